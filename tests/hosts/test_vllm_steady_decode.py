"""Steady decode against vLLM's ordinary step: the same logits, tokens and records, step by step."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.families import save

POISON = 99  # its embedding is NaN


def request(name, length, **sampling):
    start = 100 + ord(name[0]) % 20
    return {"name": name, "prompt": range(start, start + length), **sampling}


HOT = {"temperature": 1.5, "logit_bias": {POISON: -100}}
SCRIPTS = {
    "alone": {0: request("a", 5, max_tokens=123)},  # to the end of the context
    "styles": {
        0: request("greedy", 3),
        2: request("seeded", 4, temperature=0.9, top_p=0.8, top_k=20, seed=3),
        4: request("unseeded", 5, temperature=0.7, min_p=0.2),
    },
    "edits": {
        0: request("bias", 3, logit_bias={7: 2.0, 8: -1.0}),
        2: request("min", 3, logit_bias={7: 50}, stop_token_ids=[7], min_tokens=20),
        4: request("penalties", 3, frequency_penalty=1, repetition_penalty=1.3, **HOT),
        6: request("allowed", 3, allowed_token_ids=[5, 6, 7], bad_word=[5, 6], temperature=2),
    },
    "joins and leaves": {
        0: request("a", 5, max_tokens=70),
        8: request("brief", 9, max_tokens=6),
        20: request("chunked", 32),  # whose last chunk is one token
        30: request("logprobs", 4, max_tokens=5, logprobs=1),
        45: "chunked",
        50: request("chunked", 7, **HOT),
    },
    "pressure": {n: request(name, 9, max_tokens=90, **HOT) for n, name in enumerate("abcde")},
    "broken rows": {
        0: request("healthy", 5),
        5: request("nan", 5, logit_bias={POISON: 100}),
        15: request("none", 5, allowed_token_ids=[5], bad_word=[5, 5]),
    },
}


def play_both_ways(model):
    from tests.hosts import vllm_traffic

    return vllm_traffic.play_both_ways(model, SCRIPTS)


@pytest.fixture(scope="module")
def played(in_host, tmp_path_factory):
    """Gemma 3 scales its embedding, and has a KV group with a window beside one without."""
    folder = save(tmp_path_factory.mktemp("steady"), "gemma3_text", tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    weights["lm_head.weight"][POISON] = 0  # so that it is never the likeliest token
    weights = {name: weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return in_host(play_both_ways, folder)


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_changes_no_bit(played, script):
    (steps, *outcome), (ordinary_steps, *ordinary_outcome) = played[script]
    assert [vars(step) | {"steady": False} for step in steps] == list(map(vars, ordinary_steps))
    assert outcome == ordinary_outcome
    assert sum(step.steady for step in steps) > 0.7 * len(steps)
    assert bool(outcome[0]) == (script == "broken rows")


def test_new_blocks_do_not_interrupt_it(played):
    (steps, _, _), _ = played["alone"]
    assert [step.steady for step in steps] == [False] + [True] * 122


def test_logprobs_take_the_ordinary_path(played):
    (steps, _, _), _ = played["joins and leaves"]
    assert [step.steady for step in steps if "logprobs" in step.tokens] == [False] * 5


def test_the_pressure_preempts(played):
    (_, _, preemptions), _ = played["pressure"]
    assert preemptions >= 2


def test_a_broken_row_fails_alone(played):
    (steps, errors, _), _ = played["broken rows"]
    assert errors.keys() == {"nan", "none"}
    assert "NaN logits" in errors["nan"] and "no token is allowed" in errors["none"]
    for name in errors:
        assert next(step for step in steps if min(step.tokens.get(name, [0])) < 0).steady
