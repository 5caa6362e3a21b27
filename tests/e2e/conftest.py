"""The servers that the end-to-end suite shares, since a start costs most of a minute.

A test marked `ends_server` runs after all that share a server: `server` is ended by SIGTERM, and
`pressured_server` by freezing its engine. Each takes gigabytes, so at most two are up at a time.
"""

from pathlib import Path

import pytest

from tests.conftest import HOST
from tests.e2e.network import private_network
from tests.e2e.server import GPT2, Server


def pytest_collection_modifyitems(items):
    def turn(test):
        if test.path.parent != Path(__file__).parent or "alone" in test.path.name:
            return 2
        return int(test.get_closest_marker("ends_server") is not None)

    items.sort(key=turn)


def _serve(model_class, **options):
    with Server(**options) as server:
        assert server.active["host"].startswith(HOST)
        assert server.active["backend"] == "cpu"
        assert server.active["model"] == model_class
        assert server.active["scheduler"] == "AtomScheduler"
        yield server


@pytest.fixture(scope="package")
def server():
    """SmolLM2 in bf16, with default settings."""
    yield from _serve("Llama", tools=True)


@pytest.fixture
def is_private():
    """The test, and the servers that it starts, have a network of their own if that is allowed."""
    with private_network() as allowed:
        yield allowed


@pytest.fixture
def fp32_server():
    yield from _serve("Llama", dtype="float32", activation="config")


@pytest.fixture(scope="package")
def pressured_server():
    """As `server`, but with small chunks, a small cache and a short stall timeout."""
    yield from _serve(
        "Llama", chunk=48, kv_tokens=512, context=384, env={"ATOM_STALL_TIMEOUT": "15"}
    )


@pytest.fixture
def fallback_server():
    yield from _serve("host", model=GPT2, dtype="float32", activation="env")
