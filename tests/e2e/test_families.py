"""Each family under the host, in chunks, from the prefix cache and under preemption."""

import os
import random

import pytest

from tests import oracle
from tests.conftest import HOST
from tests.e2e import scheduling_checks as checks
from tests.e2e.server import Server
from tests.models.families import FAMILIES, HYBRIDS, save, save_multimodal

pytestmark = pytest.mark.slow
WHOLLY_WINDOWED = "mistral", "phi3", "mixtral", "qwen3_moe"


def serving(folder, family, ranks=1):
    save(folder, family, vocab_size=2003)
    options = {"dtype": "float32", "context": 384, "chunk": 48, "kv_tokens": 640, "ranks": ranks}
    if family in HYBRIDS:  # SGLang's pages are then one token, and waste none.
        options |= {"is_hybrid": True, "kv_tokens": 448 if HOST == "sglang" else 640}
    elif family in WHOLLY_WINDOWED and HOST == "vllm":  # A request keeps only three blocks.
        options["kv_tokens"] = 320
    return Server(model=str(folder), env={"ATOM_STALL_TIMEOUT": "15"}, **options)


def check_against_transformers(server, family):
    """Prompts are up to four times the sliding window, and half begin alike."""
    assert (server.active["backend"], server.active["model"]) == ("cpu", FAMILIES[family][0])
    start, rng = checks.prompt(40), random.Random(0)
    prompts = [start * (n % 2) + checks.prompt(rng.randrange(1, 60), n) for n in range(16)]
    lengths = {"max_tokens": 64, "ignore_eos": False}  # or SGLang 1.0 would never preempt them
    crowd = [{"prompt": each, **lengths} for each in prompts]
    outputs = checks.until_preempted(server, server.generate_together, crowd)
    for _ in range(2):
        prompts.append(prompts[1])
        outputs.append(server.generate(prompts[1], 8))
    assert outputs[-1].cached_tokens >= 32
    model = oracle.load(server.options.model)
    for prompt, output in zip(prompts, outputs, strict=True):
        oracle.check_greedy(model, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "llama"])
def test_it_matches_transformers(tmp_path, family):
    with serving(tmp_path, family) as server:
        check_against_transformers(server, family)
        checks.check_steady_decode_changes_no_token(server)
        assert "atom: loading" in server.log


@pytest.mark.parametrize(
    "family, kill",
    [("qwen3", True), ("glm4_moe", False), ("minimax_m2", True), ("qwen3_next", True)],
)
def test_two_ranks_match_too_and_losing_one_ends_the_server(tmp_path, family, kill):
    with serving(tmp_path, family, ranks=2) as server:
        check_against_transformers(server, family)
        assert len(server.engine().cpu_affinity()) <= -(-len(os.sched_getaffinity(0)) // 2)
        checks.check_losing_the_engine_ends_the_server(server, kill)


@pytest.mark.parametrize("wrapper, family", [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
def test_a_multimodal_checkpoint_serves_text(tmp_path, wrapper, family):
    whole, prompt = save_multimodal(tmp_path, wrapper, family), list(range(10, 80))
    with Server(model=str(tmp_path), dtype="float32", context=384) as server:
        assert server.active["model"] == FAMILIES[family][0]
        output = server.generate(prompt, 16)
    oracle.check_greedy(whole, prompt, output.tokens, output.logprobs)
