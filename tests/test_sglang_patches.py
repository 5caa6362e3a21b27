"""The reproduction in patches/, under SGLang's own model: stock, patched, with our scheduler."""

import os
import re
import subprocess
import sys

import pytest

from atom_plugin.hosts.sglang import HOST
from tests import patched_sglang
from tests.e2e.server import LOOPBACK, PATIENCE
from tests.simulation import sglang_platform

CASES = ["penalty_lag", "penalty_history", "aborted_token", "prompt_logprobs", "starved_chunk"]
DEFECTS = CASES if HOST.version.startswith("0.") else ["aborted_token"]

pytestmark = pytest.mark.slow


def reproduce(folder, mode="0"):
    """The cases that went wrong, and the log."""
    env = os.environ | LOOPBACK | sglang_platform.environment(folder) | {"ATOM_PLUGIN": mode}
    command = [sys.executable, patched_sglang.PATCHES / "reproduce_sglang.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    log = result.stdout + result.stderr
    verdicts = dict(re.findall(r"^(\w+): (ok|WRONG)$", log, re.MULTILINE))
    assert list(verdicts) == CASES, log
    wrong = [case for case in CASES if verdicts[case] == "WRONG"]
    assert result.returncode == bool(wrong), log
    return wrong, log


def test_stock_has_the_defects(tmp_path):
    wrong, log = reproduce(tmp_path)
    assert wrong == DEFECTS, log
    assert "atom: " not in log


def test_the_patches_cure_them(tmp_path):
    patched_sglang.copy_into(tmp_path)
    wrong, log = reproduce(tmp_path)
    assert not wrong, log
    assert "atom: " not in log


def test_our_scheduler_alone_cures_them(tmp_path):
    wrong, log = reproduce(tmp_path, "scheduler")
    assert not wrong, log
    assert re.search(r"atom: active .* model=host scheduler=AtomScheduler", log)
