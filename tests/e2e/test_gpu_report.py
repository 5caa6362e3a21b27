"""The parts of `ci/benchmark gpu` that use the host, here on the CPU."""

from argparse import Namespace

import pytest

from ci.bench.gpu import parts, run
from ci.bench.gpu.report import Part
from ci.bench.workloads import Workload
from tests.conftest import HOST
from tests.e2e.server import SMOLLM

pytestmark = pytest.mark.slow

CONTEXT = {"vllm": "--max-model-len", "sglang": "--context-length"}[HOST]


def test_a_server_is_measured_past_a_workload_that_it_refuses():
    part, flags = Part("plugin"), [CONTEXT, "256", "--served-model-name", "renamed"]
    workloads = Workload("too long", 1, 300, 2), Workload("short", 2, 16, 4)
    with pytest.raises(parts.Failure, match="too long: plugin"):
        parts.server(part, SMOLLM, flags, 600, rounds=2, workloads=workloads)
    assert list(part.scores) == ["short"] and part.scores["short"] > 0
    assert "atom: active" in part.result and "backend=cpu" in part.result


def test_the_stock_server_is_without_the_plugin_and_its_failure_is_kept(monkeypatch):
    monkeypatch.setenv("ATOM_PLUGIN", "1")  # as in our images
    part = Part("stock")
    with pytest.raises(parts.Failure, match=r"stock did not start$"):
        parts.server(part, SMOLLM, ["--quantization", "atom_int8"], 600, rounds=1)
    assert "--plugin" not in part.command and "error" in part.log.lower()
    assert "atom: " not in part.log


def test_a_report_with_the_doctors_part(tmp_path):
    args = Namespace(entry="llama3-8b", model=SMOLLM, data_dir=None, limit=None, timeout=600)
    args.output = tmp_path / "report.md"
    assert run.everything(args, [CONTEXT, "256"], ["doctor"]) == 0
    text = args.output.read_text()
    assert "| doctor | passed |\n| self-check | skipped |" in text and f"\n{HOST} " in text
    assert f"-- {CONTEXT} 256\n" in text and "memory per rank" in text
    assert "Ready to serve." in text
