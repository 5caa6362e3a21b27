"""The n-gram lookup, the draft model, and which drafts stand."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from atom_plugin.errors import AtomError
from atom_plugin.hosts.speculation import require_same_tokens
from atom_plugin.scheduling.ledger import NAN_TOKEN
from atom_plugin.speculation.config import Method, Speculation
from atom_plugin.speculation.drafter import NO_DRAFT, Chains
from atom_plugin.speculation.ngram import NgramDrafter, latest_longest_match
from atom_plugin.speculation.verification import tokens_kept
from tests.models.families import save
from tests.runner import Runner
from tests.speculation.engine import CONTEXT, Engine
from tests.speculation.test_heads import PROMPTS


def looked_up(history, sizes, count=4):
    chains = Chains(None, None, None, 99, [np.array(history)])
    guesses = itertools.islice(NgramDrafter(sizes).guesses(chains), count)
    return [int(guess.tokens) for guess in guesses]


def test_ngram_prefers_the_longest_match_and_then_the_latest():
    assert looked_up([1, 2, 3, 4, 9, 3, 5, 2, 3], range(1, 4)) == [4, 9, 3, 5]
    assert looked_up([1, 2, 3, 4, 9, 3, 5, 2, 3], range(1, 2)) == [5, 2, 3, 5]
    assert looked_up([1, 2, 3, 4, 9, 3, 5, 2, 3], range(3, 6)) == [NO_DRAFT] * 4
    assert looked_up([7], range(1, 4)) == [NO_DRAFT] * 4
    assert looked_up([7, 7], range(1, 4)) == [7] * 4


def test_ngram_matches_as_a_plain_search_does():
    rng = random.Random(0)
    for _ in range(500):
        history, longest = [rng.randrange(3) for _ in range(rng.randrange(1, 30))], rng.randrange(
            1, 7
        )
        matches = [
            (size, end)
            for size in range(1, longest + 1)
            for end in range(size, len(history))
            if history[end - size : end] == history[-size:]
        ]
        size, end = max(matches, default=(0, 0))
        assert latest_longest_match(np.array(history), longest) == (end, size)


@pytest.mark.parametrize(
    "drafts, sampled, kept",
    [
        ([5, 6, 7], [5, 6, 7, 8], 4),
        ([5, 0, 7], [5, 6, 7, 8], 2),
        ([5, NO_DRAFT, NO_DRAFT], [5, 6, 6, 6], 2),
        ([5, 6, 7], [5, 6, NAN_TOKEN, 8], 2),  # The 6 may be where the reply ends.
        ([5, 6, 7], [NAN_TOKEN, 6, 7, 8], 1),
    ],
)
def test_which_samples_stand(drafts, sampled, kept):
    assert tokens_kept(torch.tensor([drafts]), torch.tensor([sampled])).tolist() == [kept]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


def runs_of(engine):
    """How many tokens each step of the draft model has, from now on."""
    model, sizes = engine.drafter._model, []
    forward = model.forward
    model.forward = lambda tokens: sizes.append(len(tokens)) or forward(tokens)
    return sizes


def test_a_model_that_drafts_for_itself_is_always_right_and_runs_no_token_twice(llama, cpu):
    engine = Engine(llama, cpu, Method.DRAFT_MODEL, llama, torch.bfloat16, tokens=24)
    sizes = runs_of(engine)
    engine.prefill(PROMPTS, chunk=24)
    assert sizes == []
    for _ in range(5):
        engine.decode()
    assert engine.accepted == engine.drafted == 45
    assert sizes == [24, 24, 15, 3, 3] + [6, 3, 3] * 4
    plain = Runner(llama, cpu, torch.bfloat16).greedy(PROMPTS, lambda tokens: len(tokens) == 21)
    assert engine.tokens == [a + b for a, (b, _) in zip(PROMPTS, plain, strict=True)]


def test_a_draft_model_catches_up_on_just_what_it_lacks(llama, cpu):
    engine = Engine(llama, cpu, Method.DRAFT_MODEL, llama, torch.bfloat16)
    engine.prefill(PROMPTS[:1])
    assert engine.drafter.backlog(engine.chains()) == 37
    engine.decode()
    for _ in range(6):  # a pause
        engine.decode([[]])
    assert engine.drafter.backlog(engine.chains()) == 7
    # Another request begins alike, in the same slots, as after a hit in the prefix cache.
    engine.prefill([[*PROMPTS[0][:20], 1, *PROMPTS[0][21:]]])
    assert engine.drafter.backlog(engine.chains()) == 17
    engine.decode()
    assert engine.accepted == engine.drafted == 6


def test_drafts_at_the_end_of_the_context_write_nothing_past_it(llama, cpu):
    engine = Engine(llama, cpu, Method.DRAFT_MODEL, llama)
    engine.prefill([(PROMPTS[0] * 5)[: CONTEXT - 2]])
    assert engine.speculator.draft_all(engine.chains(), 3).shape == (1, 3)
    for state in engine.drafter.state.values():
        written = ~state.binding[0].keys.isnan().all(dim=(1, 2, 3))
        assert sorted(written.nonzero().flatten()) == sorted(engine.table[0])


@pytest.mark.parametrize("quantise, stored", [("atom_int8", "int8"), ("atom_fp8", "fp8")])
def test_a_quantised_draft_is_mostly_right(llama, cpu, quantise, stored):
    engine = Engine(llama, cpu, Method.DRAFT_MODEL, llama, torch.bfloat16, quantise=quantise)
    assert engine.drafter._model.build.matrices.weight_format == stored
    assert engine.model.build.matrices.weight_format == "bfloat16"
    engine.prefill(PROMPTS)
    for _ in range(10):
        engine.decode()
    assert engine.drafted / 3 < engine.accepted


def test_a_rejected_draft_whose_embedding_is_nan_changes_nothing(tmp_path, cpu):
    tensors = load_file(save(tmp_path, "llama") / "model.safetensors")
    tensors["model.embed_tokens.weight"][2] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine = Engine(tmp_path, cpu, Method.NGRAM, dtype=torch.bfloat16)
    engine.prefill(PROMPTS)
    for _ in range(8):
        engine.decode([[2, 2, 2]] * 3)
    plain = Runner(tmp_path, cpu, torch.bfloat16).greedy(PROMPTS, lambda tokens: len(tokens) == 9)
    assert all(2 not in tokens for tokens, _ in plain)
    assert engine.tokens == [a + b for a, (b, _) in zip(PROMPTS, plain, strict=True)]


def test_a_draft_with_another_vocabulary_is_refused(llama, tmp_path, cpu):
    with pytest.raises(
        AtomError, match="another vocabulary, of 300 tokens where the target has 211"
    ):
        Engine(llama, cpu, Method.DRAFT_MODEL, save(tmp_path, "qwen3", vocab_size=300))
    asked = Speculation(Method.DRAFT_MODEL, 3, model=str(save(tmp_path, "qwen3")))
    require_same_tokens(asked, str(llama), None)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    words = list(tokenizer["model"]["vocab"])
    tokenizer["model"]["vocab"] = {word: i for i, word in enumerate(words[:1] + words[:0:-1])}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(AtomError, match="its tokenizer shares 1 of the target's 211 tokens"):
        require_same_tokens(asked, str(llama), None)
