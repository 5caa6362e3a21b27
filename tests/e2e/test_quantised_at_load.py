"""Each way to ask for FP8 or MXFP4 at load, served by the real host."""

import json

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from tests.e2e import scheduling_checks as checks
from tests.e2e.server import SMOLLM, Server
from tests.hosts.forks import starter
from tests.runner import Runner

pytestmark = pytest.mark.slow

MIXED = {
    "layer_quant_config": {"*.qkv_proj": "per_block_fp8", "*.o_proj": "mxfp8"},
    "exclude_layer": ["lm_head", "model.layers.0", "vision_tower"],
}
BLOCKS = {"global_quant_config": "per_block_fp8", "exclude_layer": ["lm_head"]}


@pytest.mark.parametrize(
    "flag, online, default, weights, summary",
    [
        ("atom_fp8", {}, "ptpc_fp8", "fp8", "210 to ptpc_fp8"),
        (
            "atom_mxfp4",
            MIXED,
            "mxfp4",
            "fp8+mxfp4",
            "87 to per_block_fp8, 29 to mxfp8, 87 to mxfp4",
        ),
        (None, BLOCKS, "per_block_fp8", "fp8", "210 to per_block_fp8"),
    ],
    ids=["atom_fp8", "atom_mxfp4", "online_quant_config"],
)
def test_it_is_served_as_with_no_host(flag, online, default, weights, summary):
    fields = read_fields(SMOLLM) | {
        "online_quant_config": online | {"global_quant_config": default}
    }
    prompt, runner = checks.prompt(100), Runner(SMOLLM, CpuBackend(), torch.bfloat16, fields=fields)
    ((tokens, logprobs),) = runner.greedy([prompt], lambda tokens: len(tokens) == 20)
    args = ["--quantization", flag] if flag else []
    if online:
        args += [starter().EXTRAS, json.dumps({"online_quant_config": online})]
    with Server(args=args) as server:
        assert (server.active["model"], server.active["weights"]) == ("Llama", weights)
        miss, hit = (server.generate(prompt, 20) for _ in range(2))
    assert f"atom: modules quantised at load: {summary}" in server.log
    assert ("'vision_tower' in online_quant_config's" in server.log) == (online is MIXED)
    assert miss == hit and hit.cached_tokens
    assert (hit.tokens, hit.logprobs) == (tokens, logprobs)
