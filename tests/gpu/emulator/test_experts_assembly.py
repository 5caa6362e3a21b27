"""AITER's own `fused_moe`, where it chooses its one-stage assembly, on the weights that we lay out.

Its two-stage kernels are in CK and FlyDSL, of which there are no binaries.
"""

import csv
import importlib
import re
from types import SimpleNamespace

import pytest

from atom_plugin.kernels.verify import experts_check
from tests.gpu.emulator.conftest import ARCH, COMPUTE_UNITS
from tests.gpu.emulator.library import release
from tests.gpu.expert_formats import random_experts

pytestmark = [pytest.mark.only_on("gfx942", "gfx950"), pytest.mark.usefixtures("checkout")]


def excess(aiter, gpu, weights, token_counts):
    op = aiter.experts(weights)
    op.token_counts = token_counts
    return experts_check.experts(op, gpu, weights)


@pytest.mark.parametrize(
    "format, hidden, inner",
    [
        ("FP8 blocks", 1024, 256),
        ("FP8 blocks", 1024, 384),
        ("FP8 powers of two", 960, 192),
        ("FP8 per token", 1024, 256),
        ("FP8 per token", 1024, 192),
        ("FP8 static", 960, 96),
    ],
)
def test_fp8(aiter, gpu, ran, format, hidden, inner):
    weights = random_experts(format, hidden, inner, count=5, slots=3)
    assert excess(aiter, gpu, weights, [33, 70]) <= 1
    assert ran("fmoe_")


def tuned_kernels():
    """For each one-stage kernel that AITER's tuning gives some model, one such row."""
    rows = {}
    for path in sorted(release.ROOT.glob("aiter/configs/**/*tuned_fmoe*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            name = re.search(r"fmoe_bf16_\w*(Fp8|Bf16|MXfp4)_g1u1\w*silu\w*(?=E)", str(row))
            is_ours = row.get("cu_num") == str(COMPUTE_UNITS[ARCH]) and not row.get("_tag")
            if name and is_ours and row["doweight_stage1"] == "0":
                rows.setdefault(name[0], row)
    return rows or {"none without a checkout": None}


TUNED = tuned_kernels()
FORMATS = {"per_1x128": "FP8 blocks", "per_Token": "FP8 per token", "per_1x32": "MXFP4"}


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_kernel(aiter, gpu, ran, monkeypatch, name):
    """The row's own experts would take hours, so here it is the tuning of every shape."""
    row, fused_moe = TUNED[name], importlib.import_module("aiter.fused_moe")
    tuned = {key: int(value) if value.isdigit() else value for key, value in row.items() if value}
    table = SimpleNamespace(get=lambda keys, default: {"kernelName2": "", **tuned})
    monkeypatch.setattr(fused_moe, "cfg_2stages", (table, table))
    monkeypatch.setattr(fused_moe, "get_2stage_cfgs", fused_moe.get_2stage_cfgs.__wrapped__)
    format, tile = FORMATS[row["q_type"].split(".")[1]], int(re.search(r"\dx(\d+)", name)[1])
    hidden = 2048 if format == "MXFP4" else 1024  # one of its kernels is wrong at 1,024
    weights = random_experts(format, hidden, 2 * tile, count=4, slots=3)
    assert excess(aiter, gpu, weights, [min(tuned["token"], 19)]) <= 1
    assert ran(name)
