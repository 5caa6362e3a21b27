"""What any server with our scheduler must do, under either host and with anyone's model."""

import json
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from tests.e2e.server import SMOLLM, launcher, wait_until

POISON = 777  # the token whose embedding is NaN in `tiny_checkpoint`
BACKFILLED = "atom_placeholders_backfilled_total"
ZEROED = "atom_placeholders_zeroed_total"
STALE = "atom_stale_outputs_total"
FAILED = "atom_requests_failed_total"


def tiny_checkpoint(folder):
    """A random Llama with room for a very long prompt, and SmolLM2's tokenizer."""
    vocab, width, layers = 49152, 128, 2
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocab}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    config |= {"max_position_embeddings": 2**16, "rope_theta": 1e4, "hidden_act": "silu"}
    config |= {"tie_word_embeddings": False, "torch_dtype": "bfloat16", "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOLLM, name), folder / name)

    rows = {"model.embed_tokens": vocab, "lm_head": vocab}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        rows |= {f"{layer}.self_attn.{name}_proj": width for name in "qkvo"}
        rows |= {f"{layer}.mlp.{name}_proj": width for name in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    rng = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(count, width, generator=rng) / 8 for name, count in rows.items()}
    weights |= {name: torch.ones(width) for name in norms}
    weights["model.embed_tokens"][POISON] = torch.nan
    weights["lm_head"][POISON] = 0  # so that it is never sampled
    weights["lm_head"][1000:1008] *= 4  # so that tokens repeat, and penalties matter
    tensors = {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(1000, 2000), k=length)


def mixed_requests(count):
    """Greedy and seeded, with each kind of penalty: all state that a preemption could lose."""
    styles = [
        {},
        {"temperature": 0.9, "top_p": 0.9},
        {"frequency_penalty": 1.5},
        {"presence_penalty": 1.5, "temperature": 0.7},
        {"repetition_penalty": 1.3},
    ]
    return [
        {
            "prompt": prompt(16)[: 16 * (n % 3 == 0)]
            + prompt(60 if n % 16 == 1 else 3 + n % 13, n),
            "max_tokens": 64 + n % 17,
            # SGLang 1.0 never preempts requests that ignore EOS, since it knows their length.
            **{"ignore_eos": False, "min_tokens": 64 + n % 17},
            "seed": n,
            **styles[n % len(styles)],
        }
        for n in range(count)
    ]


def generate_under_pressure(server, requests, preemptions):
    """The outputs, having checked that the ledger worked for them and needed no repair."""
    before = Counter(server.metrics())
    outputs = server.generate_together(requests)

    wait_until(lambda: server.metrics()[STALE] > before[STALE])  # It arrives a moment later.
    grown = Counter(server.metrics()) - before
    assert grown[launcher().PREEMPTIONS] >= preemptions
    assert grown[ZEROED] >= grown[STALE] > 0
    assert server.metrics()[BACKFILLED] == grown[FAILED] == 0
    assert [len(output.tokens) for output in outputs] == [each["max_tokens"] for each in requests]
    return outputs


def until_preempted(server, send, *args):
    """What `send` gave on a try that preempted. A crowd may arrive too slowly to fill the cache."""
    before = server.metrics().get(launcher().PREEMPTIONS, 0)
    for _ in range(8):
        result = send(*args)
        for _ in range(15):  # The count arrives a moment later.
            if server.metrics().get(launcher().PREEMPTIONS, 0) > before:
                return result
            time.sleep(0.2)
    pytest.fail("no request was preempted")


def check_steady_decode_changes_no_token(server):
    """Asking for logprobs keeps a step ordinary. The server must be short of KV."""
    styles = [
        {},
        {"temperature": 0.9, "top_p": 0.9, "top_k": 50},
        {"temperature": 1.2, "min_p": 0.02},
    ]
    requests = [
        {"prompt": prompt(16) + prompt(20 + n, n), "max_tokens": 50 + 2 * n, "seed": n}
        | {"ignore_eos": False, **styles[n % 3]}  # or SGLang 1.0 would never preempt them
        for n in range(10)
    ]
    requests[0] |= {"max_tokens": 12, "min_tokens": 12, "logit_bias": {1001: 5}}
    crowd = [{**each, "logprobs": None} for each in requests]
    steady = until_preempted(server, server.generate_together, crowd)
    assert "atom: steady decode is in use" in server.log
    ordinary = server.generate_together(requests)
    assert [each.tokens for each in steady] == [each.tokens for each in ordinary]


def check_penalties_count_every_token(server):
    """A request for one token has none in flight, and `logit_bias` can play the penalty."""
    start, tokens = prompt(3) * 4, []
    for _ in range(12):
        bias = {token: -1.5 * count - 1 for token, count in Counter(tokens).items()}
        tokens += server.generate(start + tokens, 1, logit_bias=bias or None).tokens
    assert server.generate(start, 12, frequency_penalty=1.5, presence_penalty=1).tokens == tokens
    assert server.generate(start, 12).tokens != tokens


def check_nan_fails_alone(server):
    healthy = [{"prompt": prompt(20, n), "max_tokens": 100} for n in range(3)]
    expected = [output.tokens for output in server.generate_together(healthy)]
    failed = server.metrics()[FAILED]

    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.generate_together, healthy)
        with pytest.raises(httpx.HTTPStatusError) as error:
            server.generate([*prompt(40), POISON, *prompt(40)], 10)
    assert error.value.response.status_code == 500
    assert "NaN logits" in error.value.response.text

    assert [output.tokens for output in beside.result()] == expected
    # These are handed the blocks that held NaN.
    assert [output.tokens for output in server.generate_together(healthy)] == expected
    wait_until(lambda: server.metrics()[FAILED] > failed)
    assert server.metrics()[FAILED] == failed + 1
    assert server.health() == 200


def check_losing_the_engine_ends_the_server(server, kill, replica=None):
    """Freeze the engine, and then kill it or leave it."""
    engine = server.engine()
    check_a_fault_ends_the_server(server, engine.suspend, engine.kill if kill else None, replica)
    assert ("ATOM_STALL_TIMEOUT" in server.log) != kill


def check_a_fault_ends_the_server(server, fault, then=None, replica=None):
    """`fault` is called under a streaming client, and `then` once a plain one has joined it."""
    headers, routed = launcher().routing(replica)
    stream = server.client.completions.create(
        model=server.options.model,
        prompt=prompt(4),
        max_tokens=370,
        temperature=0,
        stream=True,
        extra_headers=headers,
        extra_body={"ignore_eos": True, **routed},
    )
    next(stream)
    fault()
    began, statuses = time.monotonic(), set()

    def is_down():
        statuses.add(server.health())
        return None in statuses

    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(list, stream)
        plain = pool.submit(server.generate, prompt(5), 5, replica=replica)
        if then:
            then()
        wait_until(is_down)

    # Far less than any of the host's own timeouts.
    assert time.monotonic() - began < float(server.options.env.get("ATOM_STALL_TIMEOUT", 0)) + 60
    assert 503 in statuses
    assert type(streaming.exception()) is openai.APIError  # an error event, not a cut connection
    assert plain.exception().response.status_code >= 500
    assert server.wait_for_exit() != 0
