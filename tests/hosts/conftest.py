"""Processes that have imported the installed host, shared by all the start-up tests."""

import pytest

from atom_plugin.cli.processes import forks_of
from tests.hosts.forks import config_only, starter


@pytest.fixture(scope="package")
def in_host():
    with forks_of(starter().import_host) as run:
        yield run


@pytest.fixture(scope="package")
def on_rocm():
    """The host's real ROCm classes, with only the device queries answered here."""
    with forks_of(starter().import_host_on_rocm) as run:
        yield run


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM")
