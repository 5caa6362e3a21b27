"""vLLM's own request options."""

import httpx
import pytest

MANY = range(100, 1200)


@pytest.mark.parametrize(
    "option",
    [
        {"logit_bias": dict.fromkeys(MANY, 1)},
        {"allowed_token_ids": list(MANY)},
        {"stop_token_ids": list(MANY), "min_tokens": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_oversized_option_does_not_reach_the_engine(server, option):
    with pytest.raises(httpx.HTTPStatusError) as error:
        server.generate([5, 6], 2, **option)
    assert error.value.response.status_code == 400
    assert next(iter(option)) in error.value.response.text
    assert len(server.generate([5, 6], 2).tokens) == 2


def test_allowed_token_ids(server):
    assert set(server.generate([5, 6], 6, allowed_token_ids=[700, 900]).tokens) <= {700, 900}


def test_min_tokens_takes_as_many_stop_ids_as_the_runner_holds(server):
    assert (
        len(server.generate([5, 6], 2, stop_token_ids=list(MANY[:127]), min_tokens=2).tokens) == 2
    )


@pytest.mark.parametrize(
    "constraints",
    [
        {"allowed_token_ids": [2], "min_tokens": 3},
        {"allowed_token_ids": [6403], "bad_words": ["Once"]},
        {"allowed_token_ids": [6403], "bad_words": ["OnceOnce"]},
        {"allowed_token_ids": [6403], "structured_outputs": {"regex": "(yes|no)"}},
    ],
    ids=["min_tokens", "a bad word", "a bad word, at the second token", "a grammar"],
)
def test_constraints_that_leave_no_token_are_the_clients_fault(server, constraints):
    with pytest.raises(httpx.HTTPStatusError) as error:
        server.generate([5, 6], 4, **constraints)
    assert error.value.response.status_code == 400
    assert "no token is allowed" in error.value.response.text
    assert len(server.generate([5, 6], 2).tokens) == 2


def test_a_grammar_that_has_ended_stops_before_min_tokens(server):
    options = {"structured_outputs": {"regex": "(yes|no)"}, "min_tokens": 5}
    reply = server.client.completions.create(
        model=server.options.model, prompt="Yes or no?", temperature=0, extra_body=options
    )
    assert reply.choices[0].text in ("yes", "no")
