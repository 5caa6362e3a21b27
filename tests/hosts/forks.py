"""Start-up tests each need a fresh process, but importing a host is the cost. So they fork one."""

import contextlib
import importlib
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import transformers

from atom_plugin.log import logger
from tests.conftest import HOST


def starter():
    return importlib.import_module(f"tests.hosts.start_{HOST}")


@contextlib.contextmanager
def logged():
    """Gives a list that collects what the plugin logs."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def forks_of(imports):
    """Gives `run(function, *args)`, which calls it in a fork of a process that ran `imports`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=imports) as parent:
        yield lambda *call: parent.submit(_in_fork, *call).result()


def _in_fork(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(*call).result()


def config_only(folder, architecture, model_type="llama", **fields):
    config = transformers.AutoConfig.for_model(model_type, architectures=[architecture], **fields)
    config.save_pretrained(folder)
    return str(folder)
