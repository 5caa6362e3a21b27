"""Recurrent state under the host: whatever becomes of a request, its reply keeps its bits."""

import random

import pytest

from tests.conftest import HOST, is_since
from tests.e2e import scale_out_checks, scheduling_checks
from tests.e2e.scale_out_checks import check_plain_bits, small_server
from tests.e2e.scheduling_checks import prompt
from tests.models.families import save


def abandon(server, tokens):
    body = {"model": server.options.model, "prompt": tokens, "max_tokens": 200, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.raise_for_status().iter_raw())


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_a_reply_keeps_its_bits(tmp_path, stages):
    save(tmp_path, "qwen3_5_moe_text", vocab_size=2003)
    # SGLang 1.0 saves a state at the end of a chunk only if asked to. One of the cases asks.
    has_levels = HOST == "sglang" and is_since("1.0")
    flags = ("--hybrid-cache-checkpoints-level", "3") if has_levels and stages == 2 else ()
    with small_server(tmp_path, is_hybrid=True, stages=stages, args=flags) as server:
        assert (server.active["model"], server.active["backend"]) == ("Qwen35Moe", "cpu")
        check_plain_bits(server)  # in chunks
        check_plain_bits(server)  # from the prefix cache
        is_reused = server.generate(scale_out_checks.PROMPTS[-1], 1).cached_tokens > 0
        assert is_reused == (not has_levels or stages == 2)
        for seed in range(8):
            abandon(server, prompt(random.Random(seed).randrange(1, 150), seed))
        check_plain_bits(server)  # in the slots that those have left
        scale_out_checks.check_preemption_changes_nothing(server)

        # A conversation goes on from a state in its last reply, or under vLLM 0.34 in its prompt.
        first = server.generate(prompt(100), 100)
        rest = server.generate(prompt(100) + first.tokens, 10)
        whole = server.generate(prompt(100), 110)
        assert rest.cached_tokens and rest.logprobs == whole.logprobs[100:]
        assert server.metrics()[scheduling_checks.FAILED] == 0
