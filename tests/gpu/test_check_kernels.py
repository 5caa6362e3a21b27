import re

import pytest

from atom_plugin import cli
from atom_plugin.kernels import selection
from atom_plugin.kernels.gpu import INTERPRETER
from tests.gpu.test_selection import Wrong


@pytest.fixture
def table(capsys):
    def run(status):
        selection.backend.cache_clear()
        assert cli.main(["check-kernels", "--quick", "--dtype", "float32"]) == status
        selection.backend.cache_clear()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]

    return run


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_every_op_has_an_error_and_a_time(table, monkeypatch, name):
    monkeypatch.setenv("ATOM_BACKEND", name)
    rows = table(status=0)
    ops = {
        "norm",
        "linear",
        "gated_linear",
        "logits",
        "head_linear",
        "indexer",
        "router",
        "experts",
        "rotary",
        "attention",
        "delta_net",
        "lora",
        "log_softmax",
    }
    assert {row[0] for row in rows} == ops
    for *problem, backend, error, time, result in rows:
        integers = re.search(r"INT[48]|W[48]A8", str(problem))
        bound = 2**-9 if name == "cpu" and integers else 1e-5  # see `check_coded`
        assert (backend, result) == (name, "ok") and float(error) < bound and float(time) > 0


def test_wrong_and_raising_kernels_are_reported(table, monkeypatch):
    monkeypatch.setattr(selection, "unchecked_backends", lambda: [Wrong(INTERPRETER)])
    results = [row[-1] for row in table(status=1)]
    assert "WRONG" in results and "ok" not in results
    assert any(result.startswith("FAILED: TypeError") for result in results)  # it has no window
