"""The host's API, through the `openai` client."""

import json
import math
from collections import Counter

import openai
import pytest
from transformers import AutoTokenizer

from tests.e2e.server import SMOLLM, launcher, wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time"
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}


def chat(server, **options):
    options = {"temperature": 0, "max_tokens": 24, **options}
    return server.client.chat.completions.create(model=SMOLLM, messages=FRANCE, **options)


def complete(server, prompt=STORY, **options):
    options = {"temperature": 0, "max_tokens": 16, **options}
    return server.client.completions.create(model=SMOLLM, prompt=prompt, **options)


def text(server, **options):
    return complete(server, **options).choices[0].text


def test_chat_and_its_stream(server):
    (choice,) = chat(server).choices
    assert "Paris" in choice.message.content
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
    assert "".join(pieces) == choice.message.content and len(pieces) > 2


def test_n_and_seeds(server):
    def texts(**options):
        return [each.text for each in complete(server, temperature=1.3, n=3, **options).choices]

    seeded = texts(seed=1)
    assert texts(seed=1) == seeded
    assert len({*seeded, *texts(seed=100), *texts()}) == 9


def test_stop_strings(server):
    whole = text(server)
    stop = whole.split()[5]
    (choice,) = complete(server, stop=[stop]).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_break_a_loop(server, penalty):
    def variety(**options):
        return len(set(server.generate([1000, 2000] * 3, 24, **options).tokens))

    assert variety(**penalty) > variety()


def test_filters_that_leave_one_token_are_greedy(server):
    greedy = text(server)
    assert text(server, temperature=2, seed=1) != greedy
    for only_best in ({"min_p": 1.0}, {"top_k": 1}, {"top_p": 1e-6}):
        assert text(server, temperature=2, seed=1, extra_body=only_best) == greedy


def test_min_p_keeps_exactly_the_likely_tokens(server):
    (likely,) = complete(server, max_tokens=1, logprobs=20).choices[0].logprobs.top_logprobs
    floor = max(likely.values()) + math.log(0.02)
    wanted = {token for token, logprob in likely.items() if logprob >= floor}
    options = {"temperature": 1, "max_tokens": 1, "seed": 0, "extra_body": {"min_p": 0.02}}
    drawn = Counter(each.text for each in complete(server, n=100, **options).choices)
    assert 1 < len(drawn) <= len(wanted) < 20 and set(drawn) <= wanted


def test_logprobs(server):
    for entry in chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
        best, *rest = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert len(rest) == 2 and all(each.logprob <= best.logprob <= 0 for each in rest)


def test_prompt_logprobs(server):
    echoed = complete(server, echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert "".join(echoed.tokens[:-1]) == STORY
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(STORY)
    assert echoed.token_logprobs[:-1] == [None, *launcher().prompt_logprobs(server, tokens)]


def test_logit_bias_and_min_tokens(server):
    end_of_turn = {"logit_bias": {"2": 100}}
    assert complete(server, **end_of_turn).usage.completion_tokens == 1
    longer = complete(server, **end_of_turn, extra_body={"min_tokens": 4})
    assert longer.usage.completion_tokens == 5


def test_json_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    answer = json.loads(
        chat(server, response_format=wanted, max_tokens=60).choices[0].message.content
    )
    assert answer["city"] in ("Paris", "Lyon") and isinstance(answer["capital"], bool)


def test_tool_call(server):
    tool = {
        "type": "function",
        "function": {"name": "look_up", "parameters": PLACE, "strict": True},
    }
    forced = {"type": "function", "function": {"name": "look_up"}}
    reply = chat(server, tools=[tool], tool_choice=forced, max_tokens=100)
    call = reply.choices[0].message.tool_calls[0].function
    assert call.name == "look_up" and set(json.loads(call.arguments)) == {"city", "capital"}


def test_a_client_that_disconnects_frees_the_engine(server):
    before = server.metrics()
    with complete(server, stream=True, max_tokens=8000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        wait_until(lambda: server.metrics().get(launcher().RUNNING) == 1)
    wait_until(lambda: server.metrics()[launcher().RUNNING] == 0)
    (generated,) = (name for name in before if name.endswith(":generation_tokens_total"))
    assert server.metrics()[generated] - before[generated] < 8000
    assert "Paris" in chat(server).choices[0].message.content


@pytest.mark.parametrize(
    "prompt, cause",
    [([5, 49152], "vocab"), ([5] * 9000, "(context|allowed) length")],
    ids=["unknown token", "overlong"],
)
def test_a_bad_request_is_told_why_and_harms_nobody(server, prompt, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(server, prompt)
    assert "Paris" in chat(server).choices[0].message.content
