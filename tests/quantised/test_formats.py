"""Whole models in each format, against transformers with that format's fake quantisation."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference import ReferenceBackend
from atom_plugin.models.config_file import read_fields
from ci.evaluation.runner import Runner
from tests import oracle
from tests.models.families import save
from tests.models.test_checkpoint import rewrite
from tests.models.test_families import sharded_logits
from tests.quantised import with_compressed_tensors, with_quark
from tests.quantised.models import PROMPTS, divergences, log_probabilities, record, recorded

# A near tie in the indexer changes a token by more than any rounding does, so here it keeps all.
SMOOTH = {"spread": 0.06, "index_topk": 512}


def check(folder):
    wanted, own = recorded(folder)

    def error(backend, dtype):
        return divergences(wanted, log_probabilities(Runner(folder, backend, dtype).logits))

    narrow, wide = error(CpuBackend(), torch.bfloat16), error(ReferenceBackend(), torch.float32)
    print(f"KL from the oracle: {narrow.mean() / own.mean():.2f} times its own in bf16")
    assert narrow.mean() <= 1.5 * own.mean()
    # Rounding noise would hide a wrong activation scheme. In fp32, tokens agree outright until one
    # of their inputs falls on the other side of a step.
    assert wide.quantile(0.05) <= own.quantile(0.05) / 100

    runner = Runner(folder, CpuBackend(), torch.bfloat16)
    assert torch.equal(runner.logits(PROMPTS[0], chunk=7), runner.logits(PROMPTS[0]))


@pytest.mark.parametrize(
    "family, preset, ignored",
    [
        ("llama", "FP8", ["re:.*layers.0.self_attn.k_proj"]),
        ("llama", "FP8_DYNAMIC", ["model.layers.1.mlp.down_proj"]),
        ("llama", "W8A8", []),
        ("llama", "W8A16", []),
        ("deepseek_v3", "FP8", []),
        ("deepseek_v3", "W8A8", ["re:.*shared_experts.*"]),
        ("glm_moe_dsa", "FP8_BLOCK", []),
    ],
)
def test_compressed_tensors(tmp_path, family, preset, ignored):
    check(with_compressed_tensors.write(tmp_path, family, preset, ignored))


@pytest.mark.parametrize("family, preset", [("deepseek_v3", "FP8_BLOCK"), ("llama", "FP8")])
def test_fp8(tmp_path, family, preset):
    with_compressed_tensors.write(tmp_path, family, preset, ["re:.*layers.1.self_attn.*"])
    with_compressed_tensors.respell_as_fp8(tmp_path, preset == "FP8", ["model.layers.1.self_attn"])
    check(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*with_quark.CHECKPOINTS, with_quark.BLOCKS])
def test_quark(name):
    check(with_quark.written() / name)


def write_gpt_oss(folder):
    """Random codes in the layout of OpenAI's release, which transformers decodes."""
    save(folder, "gpt_oss", spread=0.06, hidden_size=96, intermediate_size=160)
    model, changes = oracle.load(folder), {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    record(folder, model)
    rewrite(folder, changes)
    excluded = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": excluded}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    return folder


def test_gpt_oss(tmp_path):
    check(write_gpt_oss(tmp_path))


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W8A16", "gpt_oss"])
def test_two_ranks_round_as_one_does(tmp_path, preset):
    """Not so with a scale for each token, which a rank takes over its own inputs."""
    if preset == "gpt_oss":
        write_gpt_oss(tmp_path)
    else:
        with_compressed_tensors.write(tmp_path, "deepseek_v3", preset)
    wanted, own = (each[: len(PROMPTS[0])] for each in recorded(tmp_path))
    found = divergences(wanted, sharded_logits(tmp_path, 2, PROMPTS[0])[1].log_softmax(-1))
    assert found.quantile(0.05) <= own.quantile(0.05) / 100 and found.mean() <= own.mean()


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "gpt_oss", "glm_moe_dsa"])
def test_int8_at_load(tmp_path, family):
    fields = read_fields(str(save(tmp_path, family, **SMOOTH)))
    fields["quantization_config"] = {"quant_method": "atom_int8"}
    wanted, found = (
        log_probabilities(Runner(tmp_path, CpuBackend(), torch.float32, fields=each).logits)
        for each in (None, fields)
    )
    assert 1e-7 < divergences(wanted, found).median() < 1e-4  # steps of 1/127, squared


def error_of_an_fp8_cache(folder):
    plain, coded = (Runner(folder, CpuBackend(), torch.bfloat16, fp8_cache=on) for on in (0, 1))
    assert torch.equal(coded.logits(PROMPTS[0], chunk=7), coded.logits(PROMPTS[0]))
    return divergences(*(log_probabilities(each.logits) for each in (plain, coded))).median()


FP8_ERROR = 2**-8  # steps of a sixteenth, squared


def test_an_fp8_cache_of_latents(tmp_path):
    assert 0 < error_of_an_fp8_cache(save(tmp_path, "glm_moe_dsa", **SMOOTH)) < FP8_ERROR


@pytest.mark.parametrize("name", ["v_scale", "v_proj.output_scale"])
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, name):
    """Without them, these values are too small for FP8."""
    tensors = load_file(save(tmp_path, "llama", spread=0.06) / "model.safetensors")
    changes = {name: x / 2**12 for name, x in tensors.items() if "v_proj" in name}
    rewrite(
        tmp_path, changes | {name: x * 2**12 for name, x in tensors.items() if "o_proj" in name}
    )
    assert error_of_an_fp8_cache(tmp_path) > FP8_ERROR
    rewrite(
        tmp_path, {f"model.layers.{i}.self_attn.{name}": torch.tensor(2.0**-16) for i in (0, 1)}
    )
    assert error_of_an_fp8_cache(tmp_path) < FP8_ERROR
