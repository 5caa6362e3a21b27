"""Speculation on the host's GPU runner, whose verify graphs go through our recorder."""

import random
import re

import pytest

from tests import oracle
from tests.conftest import HOST
from tests.e2e import speculation_checks as checks
from tests.e2e.test_gpu_kernels import SIZES, interpreted
from tests.speculation import heads
from tests.speculation.test_heads import greedy

pytestmark = pytest.mark.slow

DRAFTS, REPLY = 3, 10
_rng = random.Random(0)
# Each takes two chunks, and its reply outgrows the window and the indexer's choice of 24 keys.
PROMPTS = [[_rng.randrange(3, 200) for _ in range(19)] for _ in range(3)]
LITTLE_WORK = {
    "vllm": ("--max-num-seqs", "4"),
    "sglang": ("--max-running-requests", "4", "--skip-server-warmup"),
}[HOST]


def served(folder, backend, method, draft=None, **options):
    """Checks the replies. Returns how many drafts of the first prompt's reply were accepted."""
    flags = checks.flags(method, draft, DRAFTS)
    with interpreted(folder, backend, True, *flags, *LITTLE_WORK, **options) as server:
        assert (server.active["backend"], server.active["speculation"]) == (backend, method)
        if HOST == "vllm":  # whose own n-gram lookup runs on the device
            assert ("the speculator is AtomSpeculator" in server.log) == (method != "ngram")
        requests = [{"prompt": each, "max_tokens": REPLY - n} for n, each in enumerate(PROMPTS)]
        outputs = server.generate_together(requests)
        logged = len(server.log)
        _, accepted = checks.acceptance(server, PROMPTS[0], REPLY, DRAFTS)  # a prefix hit
        replays = re.findall(r"replayed a graph of (\d+) tokens.*_and_cache", server.log[logged:])
    model = oracle.load(folder)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        oracle.check_greedy(model, prompt, output.tokens, output.logprobs)
    # A request alone is padded to two rows.
    assert replays.count(str(2 * (1 + DRAFTS))) >= max(REPLY - 1 - accepted, 2)
    return accepted


def check_acceptance(accepted, target, draft):
    """As many as of the drafts that the oracle `draft` makes. The reply's end may cut the last."""
    whole = PROMPTS[0] + greedy(target, PROMPTS[0], REPLY + DRAFTS)
    length, end, steps = len(PROMPTS[0]) + 1, len(PROMPTS[0]) + REPLY, 0
    while length < end:
        for token in draft(whole[:length]):
            if token != whole[length]:
                break
            length += 1
        length, steps = length + 1, steps + 1
    least = REPLY - 1 - steps
    assert 2 <= least <= accepted <= least + length - end


def briefly_trained(head):
    """So that some drafts are right, and some are not."""
    sequences = [each + greedy(head.target, each, REPLY) for each in PROMPTS]
    return head.learn(sequences, first=len(PROMPTS[0]), steps=8)


def chain_of(head):
    return lambda tokens: head.chain(tokens, DRAFTS).argmax(-1).tolist()


def test_mtp(tmp_path):
    target = heads.save_target(tmp_path, "deepseek_v32", num_hidden_layers=2)
    head = briefly_trained(heads.Mtp(target))
    check_acceptance(served(head.save(tmp_path), "triton", "mtp"), target, chain_of(head))


def test_mtp_over_recurrent_state(tmp_path):
    target = heads.save_target(tmp_path, "qwen3_next", **SIZES["qwen3_next"])
    head = briefly_trained(heads.QwenMtp(target))
    accepted = served(head.save(tmp_path), "triton", "mtp", is_hybrid=True)
    check_acceptance(accepted, target, chain_of(head))


def test_eagle3(tmp_path):
    """Half of the target's layers have a window, so the hosts keep two block tables."""
    target, taps = heads.save_target(tmp_path, "gpt_oss", num_hidden_layers=2, head_dim=16), [0, 1]
    head = briefly_trained(heads.Eagle3(target, taps, own_size=202))
    folder = head.save(tmp_path / "head", eagle_aux_hidden_state_layer_ids=taps)
    check_acceptance(served(tmp_path, "triton", "eagle3", folder), target, chain_of(head))


def test_a_draft_model(tmp_path):
    """The target itself, so every draft is right."""
    target = heads.save_target(tmp_path, "llama", num_hidden_layers=1, head_dim=16)
    backend = "aiter" if HOST == "vllm" else "triton"  # SGLang gets an empty AITER.
    accepted = served(tmp_path, backend, "draft_model", tmp_path)
    check_acceptance(accepted, target, lambda tokens: greedy(target, tokens, DRAFTS))


def test_ngram(tmp_path):
    """With its head tied and weak layers, a model repeats itself. At first nothing is drafted."""
    heads.save_target(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=True, spread=0.02)
    assert served(tmp_path, "triton", "ngram") >= DRAFTS
