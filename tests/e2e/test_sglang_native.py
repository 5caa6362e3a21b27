"""SGLang's own API."""

import json
import math

import pytest

from tests.e2e import launch_sglang

QUESTION = "The capital of France is"
GREEDY = {"temperature": 0, "max_new_tokens": 6}
PROMPT = list(range(700, 720))


def generate(server, **body):
    return server.http.post("/generate", json=body).raise_for_status().json()


def test_text_batch_and_stream_agree(server):
    alone = generate(server, text=QUESTION, sampling_params=GREEDY)
    assert "Paris" in alone["text"]
    _, in_batch = generate(server, text=["Once upon a time", QUESTION], sampling_params=GREEDY)
    assert in_batch["text"] == alone["text"]
    body = {"text": QUESTION, "sampling_params": GREEDY, "stream": True}
    *_, last, done = server.http.post("/generate", json=body).text.split("data: ")
    assert json.loads(last)["text"] == alone["text"]
    assert done.strip() == "[DONE]"


def test_every_route_to_a_logprob_gives_the_same_bits(server):
    output = server.generate(PROMPT, 4)
    assert launch_sglang.prompt_logprobs(server, PROMPT + output.tokens)[-4:] == output.logprobs
    scored = generate(
        server,
        input_ids=PROMPT,
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        token_ids_logprob=output.tokens[:1],
    )
    assert scored["meta_info"]["output_token_ids_logprobs"][0][0][0] == output.logprobs[0]


def test_samples_differ_unless_seeded_alike(server):
    def texts(**params):
        params = {"temperature": 1.5, "max_new_tokens": 8, "n": 3, **params}
        return [each["text"] for each in generate(server, text=QUESTION, sampling_params=params)]

    seeded = texts(sampling_seed=7)
    assert texts(sampling_seed=7) == seeded
    assert len({*seeded, *texts(), *texts()}) == 9


def test_regex(server):
    params = {"temperature": 1, "regex": r" (Lyon|Nice)\.", "max_new_tokens": 12}
    assert generate(server, text=QUESTION, sampling_params=params)["text"] in (" Lyon.", " Nice.")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_that_has_ended_stops_before_min_tokens(server, temperature):
    params = {"regex": "(yes|no)", "temperature": temperature, "sampling_seed": 1}
    plain, held = (
        generate(server, text=QUESTION, sampling_params=params | {"min_new_tokens": least})
        for least in (0, 5)
    )
    assert held["text"] in ("yes", "no") and held["output_ids"] == plain["output_ids"]


def test_min_tokens_still_holds_back_a_grammar_that_may_go_on(server):
    params = {"regex": "a+", "logit_bias": {"2": 100}, "min_new_tokens": 4, **GREEDY}
    assert len(generate(server, text=QUESTION, sampling_params=params)["output_ids"]) == 5


def test_constraints_that_leave_no_token_are_the_clients_fault(server):
    params = {"stop_token_ids": list(range(49152)), "min_new_tokens": 1}
    reply = server.http.post("/generate", json={"text": QUESTION, "sampling_params": params})
    assert reply.status_code == 400 and "no token is allowed" in reply.text
    assert len(server.generate(PROMPT, 1).tokens) == 1


def test_a_huge_bias_or_temperature_does_not_overflow(server):
    assert server.generate(PROMPT, 2, logit_bias={"700": 1e30}).tokens == [700, 700]
    flat = server.generate(PROMPT, 2, temperature=1e300, min_tokens=2)
    assert flat.logprobs == pytest.approx([-math.log(49151)] * 2, abs=1e-3)


def test_an_unknown_stop_id_is_harmless_beside_min_tokens(server):
    params = [{"stop_token_ids": [10**6], **GREEDY}, {"min_new_tokens": 2, **GREEDY}]
    first, second = generate(server, input_ids=[PROMPT, PROMPT], sampling_params=params)
    assert first["output_ids"] == second["output_ids"]


@pytest.mark.parametrize("wanted", [{}, {"top_logprobs_num": 2}, {"token_ids_logprob": [5]}])
def test_a_request_for_no_tokens_gets_the_same_beside_one_that_generates(server, wanted):
    def logprobs(*neighbours):
        params = [{"max_new_tokens": 0, "temperature": 0.5}, *neighbours]
        body = {"input_ids": [PROMPT] * len(params), "sampling_params": params, **wanted}
        reply = generate(server, **body, return_logprob=True)[0]["meta_info"]
        return {name: value for name, value in reply.items() if name.endswith("logprobs")}

    alone = logprobs()
    assert alone["output_token_logprobs"] == []
    assert logprobs(GREEDY) == alone


def test_beam_search_runs_beside_a_penalty(server):
    params = [{"beam_width": 3, **GREEDY}, {"presence_penalty": 1, **GREEDY}]
    alone = [generate(server, text=QUESTION, sampling_params=each)["text"] for each in params]
    together = generate(server, text=[QUESTION] * 2, sampling_params=params)
    assert [each["text"] for each in together] == alone


def test_ollama_takes_a_seed(server):
    def text(seed):
        options = {"seed": seed, "temperature": 1.5, "num_predict": 8}
        body = {"model": server.options.model, "prompt": QUESTION, "stream": False}
        reply = server.http.post("/api/generate", json=body | {"options": options})
        return reply.raise_for_status().json()["response"]

    assert text(1) == text(1) != text(2)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/generate", {"input_ids": [5, -1]}, "out of vocabulary"),
        ("/generate", {"text": "a", "return_logprob": True, "top_logprobs_num": 10**6}, "top_logp"),
        ("/generate", {"input_ids": [10**6], "image_data": "a"}, "takes no image"),
        ("/generate", {"text": "a", "custom_labels": {"a": "b"}}, "custom_labels"),
        ("/generate", {"text": "a", "token_indices_to_pool": [0]}, "token_indices_to_pool"),
        ("/generate", {"text": "a", "sampling_params": {"n": 2**40}}, "n must be"),
        ("/generate", {"input_embeds": [[0.0] * 576]}, "input_embeds"),
        ("/generate", {"text": "a", "return_sampling_mask": True}, "sampling masks"),
        ("/update_weights_from_disk", {"model_path": "other"}, "weight updates"),
        ("/release_memory_occupation", {}, "sleep mode"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}, "LoRA"),
    ],
)
def test_a_refused_call_leaves_the_server_serving(server, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400
    assert cause in reply.text
    assert len(server.generate(PROMPT, 1).tokens) == 1
