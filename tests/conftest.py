"""The hosts cannot share an environment, so pytest runs once in each, and each runs its share."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

TESTS = Path(__file__).parent
HOST = "sglang" if find_spec("sglang") else "vllm"


def is_since(release):
    """Whether the installed host is that release or a later one."""
    return Version(version(HOST)) >= Version(release)


def pytest_ignore_collect(collection_path):
    if not collection_path.name.startswith("test_") or not collection_path.is_relative_to(TESTS):
        return None
    path = str(collection_path.relative_to(TESTS))
    named = [host for host in ("vllm", "sglang") if host in path]
    runs_under = named or (["vllm", "sglang"] if path.startswith(("e2e", "hosts")) else ["vllm"])
    return None if HOST in runs_under else True
