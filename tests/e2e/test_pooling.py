"""Embeddings, classes and scores by the host's own routes."""

import random

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from tests.conftest import HOST
from tests.e2e.scheduling_checks import prompt
from tests.e2e.server import Server, refusal
from tests.models.pooled import as_sentence_transformer, save_pooled, scores, states

pytestmark = pytest.mark.slow
_LETTERS = range(1951, 2003)
PROMPTS = [
    [*_LETTERS] * (n % 2) + random.Random(n).choices(_LETTERS, k=1 + 7 * n % 90) for n in range(36)
]
EMBED = ("--is-embedding",) if HOST == "sglang" else ()  # vLLM goes by modules.json.


def serving(folder, *args, **options):
    options = {"dtype": "float32", "context": 256, "chunk": 48, **options}
    return Server(model=str(folder), args=args, **options)


def alone_and_together(server, route, field):
    """Each prompt's result, which is the same to the bit in a batch, and from the prefix cache."""

    tokenizer = AutoTokenizer.from_pretrained(server.options.model)

    def post(prompts):
        texts = tokenizer.batch_decode(prompts)  # SGLang classifies no batch of ids.
        body = {"model": server.options.model, "input": [x.replace(" ", "") for x in texts]}
        reply = server.http.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return [each[field] for each in reply.json()["data"]]

    alone = [post([each])[0] for each in PROMPTS]
    assert post(PROMPTS) == alone
    return torch.tensor(alone)


def check_embeddings(server, model, pool):
    wanted = F.normalize(torch.stack([pool(states(model, each)) for each in PROMPTS]))
    found = alone_and_together(server, "/v1/embeddings", "embedding")
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)


def check_bad_requests_fail_alone(server):
    for route, body in [
        ("/v1/embeddings", {"input": [[2003]]}),
        ("/v1/embeddings", {"input": [prompt(300)]}),
        ("/v1/embeddings", {"input": ""}),
        ("/v1/embeddings", {"input": "abc", "dimensions": -1}),
        ("/v1/completions", {"prompt": "abc"}),
    ]:
        reply = server.http.post(route, json={"model": server.options.model, **body})
        assert 400 <= reply.status_code < 500, (body, reply.text)
    for route, body in [
        ("/v1/rerank", {"query": "a", "documents": ["b", "c"]}),
        ("/v1/score", {"query": "a", "items": ["b"], "queries": "a", "documents": ["b"]}),
        ("/encode", {"text": "ab", "sampling_params": {"max_new_tokens": 5}}),
        ("/pooling", {"input": "ab", "task": "token_embed"}),
    ]:  # Each is one host's, and means little for this model.
        server.http.post(route, json={"model": server.options.model, **body})
    body = {"model": server.options.model, "input": "abc"}
    assert server.http.post("/v1/embeddings", json=body).status_code == 200


def test_qwen3_embedding(tmp_path):
    model = save_pooled(tmp_path, "qwen3")
    as_sentence_transformer(tmp_path, "lasttoken", "Qwen3ForCausalLM")
    with serving(tmp_path, *EMBED) as server:
        assert server.active["model"] == "Qwen3"
        check_embeddings(server, model, lambda each: each[-1])
        check_bad_requests_fail_alone(server)


def test_e5_mistral_on_two_ranks(tmp_path):
    model = save_pooled(tmp_path, "mistral")
    with serving(tmp_path, ranks=2) as server:
        assert server.active["model"] == "Mistral"
        check_embeddings(server, model, lambda each: each[-1])


def test_mean_pooling_is_served_or_refused(tmp_path):
    model = save_pooled(tmp_path, "llama")
    as_sentence_transformer(tmp_path, "mean_tokens", "LlamaModel")
    if HOST == "sglang":
        assert "pooling_mode_mean_tokens" in refusal(model=str(tmp_path))
        return
    with serving(tmp_path, chunk=None) as server:
        assert server.active["model"] == "Llama"
        check_embeddings(server, model, lambda each: each.mean(0))


def test_classes(tmp_path):
    model = save_pooled(tmp_path, "qwen2", labels=3)
    with serving(tmp_path) as server:
        assert server.active["model"] == "Qwen2"
        found = alone_and_together(
            server, "/v1/classify" if HOST == "sglang" else "/classify", "probs"
        )
    wanted = torch.stack([scores(model, each) for each in PROMPTS]).softmax(-1)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_scores_of_pairs(tmp_path):
    model = save_pooled(tmp_path, "qwen3", labels=1)
    query, documents = [1960, 1961], [[1970, 1971, 1972], [1980]]
    wanted = torch.cat([scores(model, query + each) for each in documents])
    with serving(tmp_path) as server:
        assert server.active["model"] == "Qwen3"
        body = {"model": server.options.model, "query": query, "items": documents}
        if HOST == "vllm":  # which takes text, and gives a probability
            letters = {"queries": "jk", "documents": ["tuv", "D"]}
            body, wanted = {"model": server.options.model, **letters}, wanted.sigmoid()
        reply = server.http.post("/v1/score", json=body).raise_for_status().json()
    found = reply["scores"] if HOST == "sglang" else [each["score"] for each in reply["data"]]
    torch.testing.assert_close(torch.tensor(found).flatten(), wanted, atol=1e-4, rtol=0)
