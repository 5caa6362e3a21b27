"""`sglang.Engine` with ATOM_PLUGIN=1, on tiny checkpoints, against transformers in fp32."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from atom_plugin.scheduling.ledger import NAN_TOKEN
from tests.e2e.server import LOOPBACK, PATIENCE

PROMPT = list(range(3, 43))
POISON = 99  # its embedding is NaN
GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
PENALISED = {**GREEDY, "repetition_penalty": 2.0}
# Every token is about as likely as any other, and this seed draws POISON some 40 tokens in.
STUMBLING = {"temperature": 1e4, "sampling_seed": 199, "max_new_tokens": 60, "ignore_eos": True}
SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
}


def run(folder, config, requests, env=(), **options):
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    if not config.tie_word_embeddings:
        oracle.model.embed_tokens.weight.data[POISON] = torch.nan
        oracle.lm_head.weight.data[POISON] = 0  # so that it is never the likeliest token
    oracle.save_pretrained(folder)
    options = {"model_path": str(folder), "dtype": "float32", **options}
    command = [sys.executable, "-m", "tests.hosts.sglang_engine"]
    command += [json.dumps(options), json.dumps(requests), folder / "results"]
    env = {**os.environ, **LOOPBACK, "ATOM_PLUGIN": "1", "CXX": "false", **dict(env)}
    env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    log = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE).stderr
    assert (folder / "results").exists(), log[-6000:]
    return SimpleNamespace(oracle=oracle, log=log, **json.loads((folder / "results").read_text()))


@torch.no_grad()
def greedy(oracle, prompt, penalty=1.0, count=GREEDY["max_new_tokens"]):
    tokens = list(prompt)
    for _ in range(count):
        logits, seen = oracle(torch.tensor([tokens])).logits[0, -1], tokens[len(prompt) :]
        logits[seen] = torch.minimum(logits[seen] * penalty, logits[seen] / penalty)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    requests = {
        "plain": {"input_ids": PROMPT, "sampling_params": GREEDY, "return_hidden_states": True},
        "too_long": {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 300}},
        "poisoned": {"input_ids": [5, POISON, 6], "sampling_params": PENALISED},
        "penalised": {"input_ids": PROMPT, "sampling_params": PENALISED},
        "outlasting": {"input_ids": [7, 8], "sampling_params": {**GREEDY, "max_new_tokens": 70}},
        "stumbling": {"input_ids": [7], "sampling_params": STUMBLING},
    }
    folder, config = tmp_path_factory.mktemp("engine"), transformers.LlamaConfig(**SIZES)
    return run(folder, config, requests, enable_return_hidden_states=True)


def test_it_serves_through_our_code(engine):
    assert "atom: active host=sglang" in engine.log
    assert "model=Llama scheduler=AtomScheduler" in engine.log
    assert engine.plain["output_ids"] == greedy(engine.oracle, PROMPT)


def test_hidden_states(engine):
    prefill, *decodes = engine.plain["meta_info"]["hidden_states"]
    tokens = torch.tensor([PROMPT + engine.plain["output_ids"][:-1]])
    expected = engine.oracle.model(tokens).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor([*prefill, *decodes]), expected, atol=1e-4, rtol=1e-4)


def test_the_context_is_lowered_to_half_the_free_memory(engine):
    # 64 KiB, at 256 bytes a token.
    assert "one request of 512 tokens does not fit the KV cache" in engine.log
    assert "lowered to 256" in engine.log
    assert "maximum context length" in engine.too_long


def test_nan_logits_fail_that_request_alone(engine):
    assert "NaN" in engine.poisoned
    assert len(engine.penalised["output_ids"]) == GREEDY["max_new_tokens"]


def test_steady_decode_takes_over_once_the_batch_only_samples(engine):
    steps = [json.loads(each) for each in re.findall(r"a steady step gave (\[.*?\])", engine.log)]
    expected = greedy(engine.oracle, [7, 8], count=70)
    assert engine.outlasting["output_ids"] == expected
    assert len(steps) < 69 and [tokens[0] for tokens in steps[-40:]] == expected[-40:]
    assert "NaN" in engine.stumbling and sum(NAN_TOKEN in tokens for tokens in steps) >= 1


def test_the_repetition_penalty_needs_no_compiler(engine):
    expected = greedy(engine.oracle, PROMPT, PENALISED["repetition_penalty"])
    assert engine.penalised["output_ids"] == expected != engine.plain["output_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "env"),
    [
        ({"chunked_prefill_size": -1, "disable_radix_cache": True}, {}),
        ({"chunked_prefill_size": 7, "page_size": 1, "enable_mixed_chunk": True}, {}),
        ({"page_size": 8, "disable_overlap_schedule": True}, {"SGLANG_USE_HND_KVCACHE": "1"}),
    ],
    ids=["no chunks or cache", "mixed chunks", "head-major pages"],
)
def test_other_settings_give_the_same_tokens(tmp_path, options, env):
    prompts = [PROMPT[:9], PROMPT, PROMPT[::-1]]
    requests = {"batch": {"input_ids": prompts, "sampling_params": GREEDY}}
    engine = run(tmp_path, transformers.LlamaConfig(**SIZES), requests, env, **options)
    assert "model=Llama" in engine.log
    assert [each["output_ids"] for each in engine.batch] == [
        greedy(engine.oracle, prompt) for prompt in prompts
    ]


@pytest.mark.slow
def test_a_host_model_with_a_sliding_window(tmp_path):
    windows = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    # SGLang's own Olmo-3 reads no RoPE base for each type of layer, and takes this one.
    rope = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in windows["layer_types"]}
    config = transformers.Olmo3Config(**SIZES, **windows, rope_parameters=rope, eos_token_id=2)
    engine = run(tmp_path, config, {"plain": {"input_ids": PROMPT, "sampling_params": GREEDY}})
    assert "model=host" in engine.log
    assert engine.plain["output_ids"] == greedy(engine.oracle, PROMPT)
