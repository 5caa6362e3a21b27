"""The GPU back ends serve a small checkpoint, under Triton's interpreter.

On a host's GPU runner, the host captures and replays its own decode graphs, through our recorder.
"""

import os
import re
from pathlib import Path

import pytest

from tests import oracle
from tests.conftest import HOST
from tests.e2e.server import Server
from tests.e2e.test_images import chat
from tests.models.families import FAMILIES, HYBRIDS, save
from tests.models.with_images import WithImages, picture

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# GPT-OSS has experts, sinks and two groups of KV. GLM-5 has latents, and indexers with a cache.
SETUPS = [("triton", "", "gpt_oss"), ("aiter", "", "gpt_oss"), ("triton", "", "glm_moe_dsa")]
SETUPS += [("triton", "", "qwen3_next")]  # which has recurrent state
# On ROCm, SGLang imports parts of AITER that need a card, and so gets an empty one.
SETUPS += [(b, "gpu runner", family) for b, _, family in SETUPS if (HOST, b) != ("sglang", "aiter")]
# The vLLM runner's platform sets the same sizes.
GRAPH_SIZES = ("--cuda-graph-bs-decode", "2", "4") if HOST == "sglang" else ()
SMALL_IMAGES = ("--skip-mm-profiling",)
if HOST == "sglang":  # Its processor and its tower's attention would want a real card.
    SMALL_IMAGES = ("--mm-attention-backend", "sdpa", "--image-processor-backend", "pil")
SIZES = {
    "gpt_oss": {"head_dim": 16, "num_hidden_layers": 2},
    "glm_moe_dsa": {"num_hidden_layers": 3},
    "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


def interpreted(checkpoint, backend, on_gpu_runner, *args, **division):
    env = {
        "ATOM_BACKEND": backend,
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{ROOT}/tests/gpu/site:{ROOT}:{os.environ.get('PYTHONPATH', ROOT)}",
        "TEST_GPU_RUNNER": HOST if on_gpu_runner else "",
    }
    options = {"dtype": "float32", "context": 128, "chunk": 16, "kv_tokens": 512, "compiler": True}
    if division.get("is_hybrid"):
        options["kv_tokens"] = 1024  # vLLM wants a block for each sequence of a graph.
        args += ("--max-mamba-cache-size", "64") if HOST == "sglang" else ()  # not half a card
    args += GRAPH_SIZES if on_gpu_runner else ()
    return Server(model=str(checkpoint), env=env, args=args, **options, **division)


@pytest.mark.parametrize("backend, runner, family", SETUPS)
def test_it_matches_transformers(tmp_path, backend, runner, family):
    checkpoint = str(save(tmp_path, family, **SIZES[family]))
    # The second is prefilled in chunks beside the others' decoding, and later hits the cache.
    prompts = [[5, 6, 7], list(range(10, 70 if family in HYBRIDS else 50)), [99]]
    with interpreted(checkpoint, backend, runner, is_hybrid=family in HYBRIDS) as server:
        requests = [{"prompt": p, "max_tokens": 5 + i} for i, p in enumerate(prompts)]
        outputs = server.generate_together(requests)
        outputs.append(server.generate(prompts[1], 6))
        assert (server.active["backend"], server.active["model"]) == (backend, FAMILIES[family][0])
        for op in ("norm", "attention"):
            assert re.search(rf"atom: {op}\(.*\) runs on {backend}$", server.log, re.MULTILINE)
        replays = re.findall(r"replayed a graph of .*_and_cache", server.log)
        assert len(replays) >= 10 if runner else not replays
    assert outputs[-1].cached_tokens
    model = oracle.load(checkpoint)
    for prompt, output in zip([*prompts, prompts[1]], outputs, strict=True):
        oracle.check_greedy(model, prompt, output.tokens, output.logprobs)


@pytest.mark.usefixtures("is_private")
def test_a_selection_crosses_the_stages_graphs(tmp_path):
    checkpoint, prompt = str(save(tmp_path, "glm_moe_dsa")), list(range(10, 40))
    with interpreted(checkpoint, "triton", "gpu runner", stages=2) as server:
        output = server.generate(prompt, 4)
        assert server.active["stages"] == "2" and "replayed a graph" in server.log
    oracle.check_greedy(oracle.load(checkpoint), prompt, output.tokens, output.logprobs)


def test_images_on_the_gpu_runner(tmp_path):
    checkpoint, parts = WithImages(tmp_path, "qwen3_5", **SIZES["qwen3_next"]), ["a", picture(0)]
    with interpreted(tmp_path, "triton", "gpu runner", *SMALL_IMAGES, is_hybrid=True) as server:
        _, tokens, logprobs = chat(server, parts)
        assert server.active["model"] == "Qwen35"
        assert re.search(r"replayed a graph of .*recur .*rotate_by_axis", server.log)
    wanted_tokens, wanted_logprobs = checkpoint.reply(parts, 12)
    assert tokens == wanted_tokens
    assert logprobs == pytest.approx(wanted_logprobs.tolist(), abs=1e-3)
