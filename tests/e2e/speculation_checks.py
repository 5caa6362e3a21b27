"""What a server that speculates must do: give the replies of one that does not, to the bit."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import HOST
from tests.e2e.server import launcher

_SGLANG_ALGORITHMS = {"draft_model": "STANDALONE", "mtp": "NEXTN"}
_SGLANG_NAMES = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
# These hosts refuse such requests themselves, under any speculation.
_REFUSED_BY_HOST = {"vllm-0.34.0": {"min_p", "logit_bias"}, "sglang-1.0.1": {"min_p"}}
ALWAYS_DRAFT = {"ATOM_DRAFTS": "fixed"}


def flags(method, model=None, drafts=3, quantisation=None, overlap=True):
    if HOST == "vllm":
        config = {"method": method, "num_speculative_tokens": drafts}
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 4} if method == "ngram" else {}
        config |= {"model": str(model)} if model else {}
        config |= {"quantization": quantisation} if quantisation else {}
        return "--speculative-config", json.dumps(config), *["--async-scheduling"] * overlap
    words = ["--speculative-algorithm", _SGLANG_ALGORITHMS.get(method, method.upper())]
    words += ["--speculative-num-steps", str(drafts)]
    words += ["--speculative-draft-model-path", str(model)] if model else []
    words += ["--speculative-draft-model-quantization", quantisation] if quantisation else []
    return (*words, *["--disable-overlap-schedule"] * (not overlap))


def reply(server, prompt, max_tokens, regex=None, logprobs=True, **sampling):
    """All of a reply that speculation could change."""
    sampling = {"temperature": 0, **sampling}
    if HOST == "vllm":
        body = {"model": server.options.model, "prompt": prompt, "max_tokens": max_tokens}
        body |= {"logprobs": 2 if logprobs else None, "return_token_ids": True, **sampling}
        body |= {"structured_outputs": {"regex": regex}} if regex else {}
        whole = server.http.post("/v1/completions", json=body).raise_for_status().json()
        (choice,) = whole["choices"]
        return {**choice, "count": whole["usage"]["completion_tokens"]}
    params = {_SGLANG_NAMES.get(name, name): value for name, value in sampling.items()}
    body = {"input_ids": prompt, "return_logprob": logprobs, "top_logprobs_num": 2 * logprobs}
    body["sampling_params"] = {"max_new_tokens": max_tokens, "regex": regex, **params}
    whole = server.http.post("/generate", json=body).raise_for_status().json()
    kept = "finish_reason", "completion_tokens", "output_token_logprobs", "output_top_logprobs"
    details = {name: whole["meta_info"].get(name) for name in kept}
    return {"text": whole["text"], "token_ids": whole["output_ids"], **details}


def replies(server, requests, clients=None):
    with ThreadPoolExecutor(clients or len(requests)) as pool:
        return list(pool.map(lambda request: reply(server, **request), requests))


def varied(prompts, plain_server, regex, length=40):
    """A request of every kind on these prompts, with stops taken from the plain replies."""
    greedy = [reply(plain_server, each, length) for each in prompts[:3]]
    text, tokens = greedy[0]["text"], greedy[1]["token_ids"]
    words = text.split()
    favourite = max(greedy[2]["token_ids"], key=greedy[2]["token_ids"].count)
    kinds = [
        {"stop": [text[len(text) // 2 :][:9]]},
        {"stop_token_ids": [tokens[len(tokens) // 2]]},
        {"stop_token_ids": [favourite], "min_tokens": 14},
        {},
        {"logprobs": False},
        {"temperature": 0.3, "seed": 1},
        {"temperature": 1.0, "top_k": 3, "top_p": 0.9, "seed": 2},
        {"temperature": 0.7, "min_p": 0.3, "seed": 3, "logprobs": False},
        {"frequency_penalty": 0.03, "presence_penalty": 0.1},
        {"repetition_penalty": 1.05, "temperature": 0.2, "seed": 4},
        {"logit_bias": {str(favourite): -0.7}},
        {"regex": regex},
        {"regex": regex, "temperature": 0.5, "seed": 5, "frequency_penalty": 0.1},
        {"max_tokens": 1},
        {"max_tokens": 2},
        {"max_tokens": 7},
        # Two reasons to stop in one step: the earlier wins.
        {"prompt": prompts[0], "stop": [words[10], words[9]]},
        {"prompt": prompts[0], "stop": [words[10]], "stop_token_ids": [greedy[0]["token_ids"][9]]},
    ]
    return [
        {"prompt": prompts[n % len(prompts)], "max_tokens": length, **kind}
        for n, kind in enumerate(kinds)
    ]


def check_same_replies(server, requests, expected):
    """In a crowd, and then two at a time from the prefix cache."""
    refused, served = _REFUSED_BY_HOST.get(server.active["host"], set()), []
    for request, plain in zip(requests, expected, strict=True):
        if fields := refused & request.keys():
            with pytest.raises(httpx.HTTPStatusError, match="400") as error:
                reply(server, **request)
            assert fields.pop() in error.value.response.text
        else:
            served.append((request, plain))
    for clients in (None, 2):
        found = replies(server, [request for request, _ in served], clients)
        changed = [
            ({**request, "prompt": ...}, [name for name in plain if own[name] != plain[name]])
            for (request, plain), own in zip(served, found, strict=True)
            if own != plain
        ]
        assert not changed, changed


def acceptance(server, prompt, max_tokens, past_the_end=0):
    """Of one request, by the host's own metrics: its drafts that were verified, and accepted.

    A step of fixed width may accept up to `past_the_end` drafts that the reply has no room for.
    """
    if HOST == "sglang":
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": max_tokens}}
        body["sampling_params"] |= {"temperature": 0, "ignore_eos": True}
        details = server.http.post("/generate", json=body).raise_for_status().json()["meta_info"]
        accepted = details["spec_num_correct_drafts"]
        assert 0 <= 1 + accepted + details["spec_verify_ct"] - max_tokens <= past_the_end
        return details["spec_num_proposed_drafts"], accepted
    names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = server.metrics()
    launcher().generate(server, prompt, max_tokens, {"temperature": 0})
    after = server.metrics()
    return tuple(after[name] - before[name] for name in names)
