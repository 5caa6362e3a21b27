"""Whatever a request holds, it is served or told which field is at fault, and the server goes on.

To try other values, set ATOM_TEST_SEED.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.e2e.request_cases import ROUTES, Schemas, cases

SEED = int(os.environ.get("ATOM_TEST_SEED", 0))
CLIENTS = 8  # Some faults show only in a batch with another kind of request.
# A kept connection could time out on the server just as it is reused.
HEADERS = {"Content-Type": "application/json", "Connection": "close"}

_NOT_GENERATION = re.compile(r"tokenize|encode|classify|embed|invocations")  # The last is chat.
_LENGTH = r"max_(new_|completion_)?tokens|token count"
_GRAMMAR = r"grammar|structured.output|schema"
_PROMPT = r"prompt|token id|conversation|message|multimodal|content|input item|blocks"
# The hosts' other words for a field.
OTHER_NAMES = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], _LENGTH),
    **dict.fromkeys(["max_new_tokens", "num_predict"], _LENGTH),
    **dict.fromkeys(["response_format", "structured_outputs", "output_config"], _GRAMMAR),
    "json_schema": _GRAMMAR,
    "text": f"{_GRAMMAR}|{_PROMPT}",
    **dict.fromkeys(["prompt", "messages", "input", "input_ids", "query", "items"], _PROMPT),
    **dict.fromkeys(["vllm_xargs", "kv_transfer_params", "ec_transfer_params"], "extra_args"),
    "truncate_prompt_tokens": "prompt cannot be empty",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "stop_sequences": "stop",
    "label_token_ids": "token.id|logprobs|candidate list",
    "instances": "text, input_ids",
    "parameters": "keyword argument",
    "use_beam_search": "beam|logprob_token_ids|number too large",  # It fails in its own words.
    "top_logprobs": "top_logprobs_num",
    "logprobs": "top_logprobs",
    "top_logprobs_num": "top_logprobs",
    "beam_width": "beam search",
    "system": _PROMPT,
    "rid": "request ID",
    "data_parallel_rank": "routed_dp_rank",
    "previous_response_id": "response_id",
    "lora_path": "LoRA adapter",
    "return_hidden_states": "hidden.states",
    "score_extraction_token": "score_extraction_token_id",
    "include": "logprobs",
}


def fault(server, case):
    """What is wrong with the server's reply to `case`, or None."""
    body = json.dumps(case.body(server.options.model))
    try:
        reply = server.http.post(case.route, content=body, headers=HEADERS)
    except httpx.TransportError as error:
        return repr(error)
    status, text = reply.status_code, reply.text.replace("\\n", " ")
    if status == 200:
        # A stream has begun with 200 before its request is checked.
        error = re.search(r'"error": ?[{"].*', text)
        if not error:
            return None
        text = error[0]
        status = 500 if re.search(r'"code": ?5\d\d|InternalServerError', text) else 400
    if not 400 <= status < 500:
        return f"status {status}: {text[:300]}"
    if "JSON decode error" in text and re.search(r"NaN|Infinity|\\ud800|\d{400}", body):
        return None  # SGLang's parser takes none of these, and gives the position.
    text = re.sub(r'"\w+": ?|"\w*[Ee]rror"', " ", text)  # The reply's own keys name nothing.
    for name in case.names():
        words = re.escape(name).replace("_", "[_ -]")
        if re.search(rf"(?<![a-z])({words})(?![a-z])", text, re.IGNORECASE):
            return None
        if name in OTHER_NAMES and re.search(OTHER_NAMES[name], text, re.IGNORECASE):
            return None
    return f"status {status} names no field: {text[:300]}"


def check(server, **amounts):
    before = server.generate([5, 6, 7], 4)
    tried = cases(Schemas(server), SEED, **amounts)
    with ThreadPoolExecutor(CLIENTS) as pool:
        faults = pool.map(lambda case: fault(server, case), tried)
        found = [f"{case}\n    {why}" for case, why in zip(tried, faults, strict=True) if why]
    assert server.health() == 200, server.log[-6000:]
    assert not found, f"{len(found)} of {len(tried)}, with seed {SEED}:\n" + "\n".join(found[:20])
    assert server.generate([5, 6, 7], 4) == before


def test_every_route_that_samples_is_tried_and_serves_its_plain_request(server):
    bodies = Schemas(server).bodies
    sampling = {"max_tokens", "max_output_tokens", "sampling_params", "options"}
    routes = {route for route, body in bodies.items() if sampling & set(body.get("properties", ()))}
    assert {route for route in routes - set(ROUTES) if not _NOT_GENERATION.search(route)} == set()
    for route in bodies.keys() & ROUTES.keys():
        model = {} if route == "/generate" else {"model": server.options.model}
        assert server.http.post(route, json=ROUTES[route] | model).status_code == 200, route


def test_each_field_with_an_extreme_value(server):
    check(server, values_per_field=2, mixtures_per_route=10)


@pytest.mark.slow
def test_each_field_with_many_extreme_values(server):
    check(server, values_per_field=30, mixtures_per_route=200)
