"""Requests that end a stock host or get a 500 from it, and that patches/ cures too."""

from tests.conftest import HOST, is_since

_COMPLETION = {"prompt": [5, 6], "max_tokens": 3}
_NATIVE = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 3}}
# The request, and the field for which it is refused. With None it is served.
_BY_HOST = {
    "vllm": [
        ("/v1/completions", _COMPLETION | {"seed": 2**63 - 1, "n": 2}, None),
        ("/v1/completions", _COMPLETION | {"repetition_penalty": 1e300}, "repetition_penalty"),
        ("/v1/completions", _COMPLETION | {"top_k": 2**70}, "top_k" if is_since("0.36") else None),
    ],
    "sglang": [
        ("/v1/completions", _COMPLETION | {"top_k": 2**31}, None),
        (
            "/v1/completions",
            _COMPLETION | {"stop_token_ids": [10**6], "min_tokens": 2},
            "stop_token_ids",
        ),
        ("/v1/completions", _COMPLETION | {"stop_regex": "("}, "stop_regex"),
        (
            "/generate",
            _NATIVE | {"return_logprob": True, "logprob_start_len": -5},
            "logprob_start_len",
        ),
    ],
}
REQUESTS = _BY_HOST[HOST]


def check(server, route, body, field):
    model = {} if route == "/generate" else {"model": str(server.options.model)}
    reply = server.http.post(route, json=body | model)
    assert reply.status_code == (400 if field else 200), reply.text
    assert not field or field in reply.text
    assert len(server.generate([5, 6], 2).tokens) == 2
