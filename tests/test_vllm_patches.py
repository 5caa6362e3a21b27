"""The reproduction in patches/, under vLLM's own model: stock, patched, and with our scheduler."""

import os
import re
import subprocess
import sys

import pytest

from tests import vllm_platform
from tests.e2e.server import LOOPBACK, PATIENCE
from tests.vllm_platform import patched

pytestmark = pytest.mark.slow

VARIANTS = {"stock": "0", "patched": "0", "scheduler": "scheduler"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each variant's verdicts, exit status and log. They run side by side, to save time."""
    started = {}
    for variant, mode in VARIANTS.items():
        folder = tmp_path_factory.mktemp(variant)
        if variant == "patched":
            patched.copy_into(folder)
        env = os.environ | LOOPBACK | vllm_platform.environment(folder) | {"ATOM_PLUGIN": mode}
        command = [sys.executable, patched.PATCHES / "reproduce_vllm.py"]
        with open(folder / "log", "wb") as log:
            started[variant] = folder, subprocess.Popen(command, env=env, stdout=log, stderr=log)
    results = {}
    try:
        for variant, (folder, process) in started.items():
            status, log = process.wait(PATIENCE), (folder / "log").read_text()
            verdicts = dict(re.findall(r"^(\w+): (ok|WRONG)$", log, re.MULTILINE))
            results[variant] = verdicts, status, log
    finally:
        for _, process in started.values():
            process.kill()
    return results


def test_stock_has_both_defects(runs):
    verdicts, status, log = runs["stock"]
    assert (verdicts, status) == ({"withdrawn_chunk": "WRONG", "reused_id": "WRONG"}, 1), log
    assert "atom: " not in log


def test_the_patches_cure_them(runs):
    verdicts, status, log = runs["patched"]
    assert (verdicts, status) == ({"withdrawn_chunk": "ok", "reused_id": "ok"}, 0), log
    assert "atom: " not in log


def test_our_scheduler_alone_cures_them(runs):
    verdicts, status, log = runs["scheduler"]
    assert (verdicts, status) == ({"withdrawn_chunk": "ok", "reused_id": "ok"}, 0), log
    assert re.search(r"atom: active .* model=host scheduler=AtomScheduler", log)
