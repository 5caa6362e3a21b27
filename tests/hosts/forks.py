"""What the start-up tests share. Each runs in a fork of a process that has imported the host."""

import contextlib
import importlib
import logging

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


def config_only(folder, architecture, model_type="llama", **fields):
    config = transformers.AutoConfig.for_model(model_type, architectures=[architecture], **fields)
    config.save_pretrained(folder)
    return str(folder)
