"""Every Triton kernel compiles well for the AMD GPUs that we name."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.ahead_of_time import ARCHITECTURES, MODELS

MULTIPLYING = {
    "project",
    "prefill",
    "decode",
    "project_pairs",
    "attend_latent",
    "attend_expanded",
    "score_keys",
    "invert",
    "scan",
    "shrink",
    "expand",
}
PRODUCTS = {"project", "sum_splits", "project_pairs"}
PLAIN = PRODUCTS | {"prefill", "decode", "add_norm", "gate_and_mul", "route"}
KERNELS = {
    **dict.fromkeys(MODELS, PLAIN | {"rotate_and_cache", "merge"}),
    "latent": {"rotate_and_cache", "attend_latent", "merge_latent", "score_keys", "keep_best"},
    "expanded": {"gather_latents", "attend_expanded"},
    "staging": {"scrub_unused", "stage_queries", "list_slots", "merge_latent"},
    "quantised": PRODUCTS | {"round_rows", "quantise"},
    "int4": PRODUCTS | {"round_rows", "reorder_rows"},
    "hybrid": {"prepare", "recur", "finish", "invert", "scan", "sigmoid_gate", "rotate_by_axis"},
    "lora": {"shrink", "expand"},
}


def check(arch, problems):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", arch, *problems]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    compiled = [json.loads(line) for line in lines]
    found = {(each["problem"], each["kernel"]) for each in compiled}
    assert found == {
        (problem, kernel) for problem in problems for kernel in KERNELS[problem.split(":")[1]]
    }
    for each in compiled:
        assert each["binary"] and each["lds"] <= ARCHITECTURES[arch][1], each
        multiplies = each["kernel"] in MULTIPLYING
        in_fp32 = each["problem"].startswith("float32") or each["kernel"] in ("invert", "scan")
        if multiplies and arch == "gfx1201" and in_fp32:
            continue  # RDNA 4 has no matrix instruction for fp32, and the scalar code spills
        if (arch, each["kernel"]) == ("gfx1201", "attend_latent"):
            continue  # its registers cannot hold queries of 576 features
        assert each["spills"] == each["scratch"] == 0, each
        assert bool(each["matrix_instructions"]) == multiplies, each


@pytest.mark.parametrize(
    "arch, problem",
    [
        ("gfx942", "bfloat16:shuffled"),
        ("gfx950", "float16:smollm2"),
        ("gfx1201", "bfloat16:llama-8b"),
    ],
)
def test_a_sample(arch, problem):
    check(arch, [problem])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_matrix(arch, dtype):
    shuffles = arch != "gfx1201" and dtype != "float32"  # where AITER has its assembly
    check(arch, [f"{dtype}:{model}" for model in KERNELS if shuffles or model != "shuffled"])
