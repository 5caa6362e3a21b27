"""Random traffic and known failures on SGLang's real scheduler. ci/simulate runs more traffic.

SGLang settles on a platform once in a process, so each of these has its own.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.server import PATIENCE

HERE = Path(__file__).parent


def check_passes(*files, python_flags=()):
    pytest_flags = ("-q", "-p", "no:cacheprovider", *(HERE / name for name in files))
    command = [sys.executable, *python_flags, "-m", "pytest", *pytest_flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert result.returncode == 0, (result.stdout + result.stderr)[-12_000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 50


def test_failures_and_traffic():
    check_passes("sglang_failures.py", "sglang_traffic.py")


@pytest.mark.slow
def test_nothing_rests_on_an_assert():
    """pytest turns the tests' own asserts into ifs, so -O removes only SGLang's and ours."""
    check_passes("sglang_failures.py", python_flags=["-O"])
