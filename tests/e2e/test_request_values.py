"""The right answer to a value at the edge of its range. docs/requests.md lists them."""

import json

import httpx
import pytest

from tests.e2e import fatal_requests

PROMPT = [6403, 1980, 253, 655]
SEEDED = {"temperature": 1.5, "seed": 3}


@pytest.mark.parametrize("route, body, field", fatal_requests.REQUESTS)
def test_a_request_that_ends_a_stock_host(server, route, body, field):
    fatal_requests.check(server, route, body, field)


@pytest.mark.parametrize("top_k", [2**31, 2**63 - 1])
def test_a_huge_top_k_is_no_top_k(server, top_k):
    unfiltered = server.generate(PROMPT, 8, **SEEDED, top_k=-1)
    assert server.generate(PROMPT, 8, **SEEDED, top_k=top_k) == unfiltered
    assert server.generate(PROMPT, 8, **SEEDED, top_k=2).tokens != unfiltered.tokens


def test_the_largest_seed_gives_samples_that_differ_and_repeat(server):
    def texts():
        options = {"prompt": PROMPT, "max_tokens": 8, "temperature": 1.5, "n": 3, "seed": 2**63 - 1}
        reply = server.client.completions.create(model=server.options.model, **options)
        return [choice.text for choice in reply.choices]

    first = texts()
    assert texts() == first and len(set(first)) == 3


def test_a_vanishing_repetition_penalty_repeats_and_does_not_overflow(server):
    tokens = server.generate(PROMPT, 6, repetition_penalty=1e-300).tokens
    assert tokens == server.generate(PROMPT, 6, repetition_penalty=1e-6).tokens
    assert tokens != server.generate(PROMPT, 6).tokens


@pytest.mark.parametrize("stream", [False, True])
def test_half_a_surrogate_pair_in_a_prompt_is_a_bad_request(server, stream):
    body = {"model": server.options.model, "prompt": "a\ud83d", "stream": stream}
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("/v1/completions", content=json.dumps(body), headers=headers)
    assert reply.status_code == 400 and "prompt" in reply.text and "surrogate" in reply.text


def test_a_number_that_is_not_a_token_is_refused_in_a_bias(server):
    with pytest.raises(httpx.HTTPStatusError) as error:
        server.generate(PROMPT, 1, logit_bias={"(": 1})
    assert error.value.response.status_code == 400 and "logit_bias" in error.value.response.text
