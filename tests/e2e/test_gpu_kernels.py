"""The GPU back ends serve a small checkpoint, under Triton's interpreter."""

import re
from pathlib import Path

import pytest

from tests import oracle
from tests.conftest import HOST
from tests.e2e.server import Server
from tests.models.families import FAMILIES, save

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# GPT-OSS has experts, sinks and two groups of KV. GLM-5 has latents, and indexers with a cache.
SETUPS = [("triton", "", "gpt_oss"), ("aiter", "", "gpt_oss"), ("triton", "", "glm_moe_dsa")]
if HOST == "vllm":
    SETUPS += [(backend, "gpu runner", family) for backend, _, family in SETUPS]
SIZES = {
    "gpt_oss": {"head_dim": 16, "num_hidden_layers": 2},
    "glm_moe_dsa": {"num_hidden_layers": 3},
}


@pytest.mark.parametrize("backend, runner, family", SETUPS)
def test_it_matches_transformers(tmp_path, backend, runner, family):
    checkpoint = str(save(tmp_path, family, **SIZES[family]))
    env = {
        "ATOM_BACKEND": backend,
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{ROOT}/tests/gpu/site:{ROOT}",
        "TEST_VLLM_GPU_RUNNER": runner,
    }
    # The second is prefilled in chunks beside the others' decoding, and later hits the cache.
    prompts = [[5, 6, 7], list(range(10, 50)), [99]]
    options = {"dtype": "float32", "context": 128, "chunk": 16, "kv_tokens": 512, "compiler": True}
    with Server(model=checkpoint, env=env, **options) as server:
        outputs = server.generate_together([{"prompt": p, "max_tokens": 6} for p in prompts])
        outputs.append(server.generate(prompts[1], 6))
        assert (server.active["backend"], server.active["model"]) == (backend, FAMILIES[family][0])
        for op in ("norm", "attention"):
            assert re.search(rf"atom: {op}\(.*\) runs on {backend}$", server.log, re.MULTILINE)
        assert ("serving on the GPU runner" in server.log) == bool(runner)
    assert outputs[-1].cached_tokens
    model = oracle.load(checkpoint)
    for prompt, output in zip([*prompts, prompts[1]], outputs, strict=True):
        oracle.check_greedy(model, prompt, output.tokens, output.logprobs)
