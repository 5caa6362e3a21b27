"""Whole models in each format, against transformers with that format's fake quantisation."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.layers.vocabulary import EMBEDDING, HEAD
from atom_plugin.models.config_file import read_fields
from atom_plugin.weights.integers import INTEGER_FORMATS, to_int8
from tests import oracle
from tests.models.families import edit_config, save
from tests.models.test_checkpoint import rewrite
from tests.models.test_families import thread_group
from tests.quantised import ties, with_compressed_tensors, with_quark
from tests.quantised.models import PROMPTS, divergences, log_probabilities, record, recorded
from tests.runner import Runner

# A near tie in the indexer changes a token by more than any rounding does, so here it keeps all.
SMOOTH = {"spread": 0.06, "index_topk": 512}


def check_in_bf16(folder):
    wanted, own = recorded(folder)
    runner = Runner(folder, CpuBackend(), torch.bfloat16)
    narrow = divergences(wanted, log_probabilities(runner.logits))
    print(f"KL from the oracle: {narrow.mean() / own.mean():.2f} times its own in bf16")
    assert narrow.mean() <= 1.5 * own.mean()
    assert torch.equal(runner.logits(PROMPTS[0], chunk=7), runner.logits(PROMPTS[0]))


def check(folder):
    check_in_bf16(folder)
    # Rounding noise would hide a wrong scale or activation scheme, and fp32 does not.
    assert ties.agrees(folder, Runner(folder, ReferenceBackend(), torch.float32).logits)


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
        ("phi3", "FP8_BLOCK", []),
        ("gemma3_text", "FP8_DYNAMIC", []),
        ("minimax_m2", "FP8_BLOCK", []),
        ("qwen3_next", "FP8_BLOCK", ["re:.*in_proj_ba", "re:.*shared_expert_gate"]),
        pytest.param(
            "qwen3_5_moe_text", "FP8_DYNAMIC", ["re:.*(_[ab]|_gate)$"], marks=pytest.mark.slow
        ),
        pytest.param("phi3", "FP8", [], marks=pytest.mark.slow),
        pytest.param("gemma2", "W8A16", [], marks=pytest.mark.slow),
        pytest.param("granite", "FP8_DYNAMIC", [], marks=pytest.mark.slow),
        pytest.param("ministral3", "FP8", [], marks=pytest.mark.slow),
    ],
)
def test_compressed_tensors(checkpoint, family, preset, ignored):
    check(checkpoint(family, preset, *ignored))


@pytest.mark.slow
def test_a_hybrids_quantised_gates_are_widened(checkpoint):
    """As a router is. Their inputs are then not rounded, so fp32 differs from the library's."""
    check_in_bf16(checkpoint("qwen3_5_moe_text", "FP8_DYNAMIC"))


@pytest.mark.parametrize("family, preset", [("deepseek_v3", "FP8_BLOCK"), ("llama", "FP8")])
def test_fp8(tmp_path, family, preset):
    with_compressed_tensors.write(tmp_path, family, preset, ["re:.*layers.1.self_attn.*"])
    with_compressed_tensors.respell_as_fp8(tmp_path, preset == "FP8", ["model.layers.1.self_attn"])
    check(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*with_quark.CHECKPOINTS, with_quark.BLOCKS])
def test_quark(name):
    check(with_quark.written() / name)


def write_gpt_oss(folder, **fields):
    """Random codes in the layout of OpenAI's release, which transformers decodes."""
    save(folder, "gpt_oss", spread=0.06, hidden_size=96, intermediate_size=160, **fields)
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


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt_oss"))


def test_gpt_oss(gpt_oss):
    check(gpt_oss)


def one_by_one(tensors):
    """OpenAI's experts under the names that vLLM reads of Quark's."""
    suffixes = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}
    changes = {}
    for name, fused in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\w+_proj)_(\w+)", name):
            experts, part, kind = found.groups()
            changes[name] = None
            for index, each in enumerate(fused.flatten(2) if kind == "blocks" else fused):
                changes[f"{experts}.{index}.{part}.{suffixes[kind]}"] = each.clone()
        elif ".router." in name:
            changes |= {name: None, name.replace(".router.", ".router.linear."): fused.clone()}
    return changes


def test_gpt_oss_with_its_experts_one_by_one(gpt_oss, tmp_path):
    shutil.copytree(gpt_oss, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, one_by_one(load_file(tmp_path / "model.safetensors")))
    weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    method = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    edit_config(tmp_path, quantization_config=method)
    folders = gpt_oss, tmp_path
    alone = (Runner(each, CpuBackend(), torch.float32).logits(PROMPTS[0]) for each in folders)
    assert torch.equal(*alone)
    assert torch.equal(*(on_two_ranks(each, PROMPTS[:1])[0] for each in folders))


def on_two_ranks(folder, prompts, fields=None):
    return on_ranks(2, folder, prompts, fields)


def on_ranks(size, folder, prompts, fields=None, backend=CpuBackend):
    """Each prompt's logits, which the ranks must agree on."""
    ranks = thread_group(size)
    runners = [
        Runner(folder, backend(), torch.float32, ranks=each, fields=fields) for each in ranks
    ]

    def run(runner):  # A chunk of 130 is run op by op, and a shorter one is recorded.
        return [runner.logits(prompt, chunk=130) for prompt in prompts]

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(run, runners)
    assert all(all(map(torch.equal, first, other)) for other in others)
    return first


def errors_on_two_ranks(folder):
    """Against the oracle's own: one prompt's mean, and the worst token in each prompt's start."""
    wanted, own = recorded(folder)
    wanted = wanted.chunk(len(PROMPTS))
    whole, *starts = on_two_ranks(folder, [PROMPTS[0], *(prompt[:4] for prompt in PROMPTS)])

    def errors(wanted, logits):  # In fp32, a KL's own noise would be as large as the bound.
        return divergences(*(x.double().log_softmax(-1) for x in (wanted[: len(logits)], logits)))

    worst = torch.stack([errors(*pair).max() for pair in zip(wanted, starts, strict=True)])
    return errors(wanted[0], whole).mean() / own[: len(whole)].mean(), worst / own.quantile(0.05)


def two_ranks_agree(folder):
    """C cannot follow the oracle at ties. So it gets several starts, too short to meet many."""
    mean, starts = errors_on_two_ranks(folder)
    return mean <= 1 and (starts <= 1 / 100).sum() >= 2


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W8A16", "gpt_oss"])
def test_two_ranks_round_as_one_does(checkpoint, gpt_oss, preset):
    """Not so with a scale for each token, which a rank takes over its own inputs."""
    assert two_ranks_agree(gpt_oss if preset == "gpt_oss" else checkpoint("deepseek_v3", preset))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss-mxfp4-fp8", "gpt-oss-fp8"])
def test_quarks_gpt_oss_on_two_ranks(name):
    assert two_ranks_agree(with_quark.written() / name)


def test_two_ranks_with_a_wrong_input_scale_do_not(checkpoint, tmp_path):
    shutil.copytree(checkpoint("deepseek_v3", "FP8"), tmp_path, dirs_exist_ok=True)
    name = "model.layers.0.mlp.down_proj.input_scale"
    rewrite(tmp_path, {name: load_file(tmp_path / "model.safetensors")[name] * 1.01})
    assert not two_ranks_agree(tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "granitemoe", "gpt_oss", "glm_moe_dsa"])
def test_integers_at_load(tmp_path, family):
    undamped = {"residual_multiplier": 1.0} if family == "granitemoe" else {}
    fields = read_fields(str(save(tmp_path, family, **SMOOTH, **undamped)))
    # The head is INT8 in every format. Rounded beforehand, its error does not hide the layers'.
    tensors = load_file(tmp_path / "model.safetensors")
    head = HEAD if HEAD in tensors else EMBEDDING
    rewrite(tmp_path, {head: to_int8(tensors[head]).dense()})
    found = {None: log_probabilities(Runner(tmp_path, CpuBackend(), torch.float32).logits)}
    for name in INTEGER_FORMATS:
        asked = fields | {"quantization_config": {"quant_method": name}}
        runner = Runner(tmp_path, CpuBackend(), torch.float32, fields=asked)
        found[name] = log_probabilities(runner.logits)
        assert torch.equal(runner.logits(PROMPTS[0], chunk=7), runner.logits(PROMPTS[0]))

    def error(name, against=None):
        return divergences(found[against], found[name]).median()

    assert 1e-7 < error("atom_int8") < 1e-4  # steps of 1/127, squared
    assert 10 < error("atom_int4") / error("atom_int8") < (255 / 15) ** 2
    # Inputs in 8 bits lose about as much as weights in 8 bits do.
    for name, twin in (("atom_w8a8", "atom_int8"), ("atom_w4a8", "atom_int4")):
        assert 0.1 < error(name, against=twin) / error("atom_int8") < 3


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
