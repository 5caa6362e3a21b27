"""Whole models that are quantised as they load, and what an online_quant_config means for them."""

import re
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.models.config_file import read_fields
from atom_plugin.quantised import Element, Quantised
from atom_plugin.weights.matrices import Matrices
from atom_plugin.weights.online_config import SCHEMES
from tests.hosts.forks import logged
from tests.models.families import edit_config, save
from tests.models.test_families import ThreadRanks
from tests.quantised import with_quark
from tests.quantised.models import PROMPTS, divergences, record, unquantised
from tests.quantised.test_formats import check, on_two_ranks, two_ranks_agree, write_gpt_oss
from tests.quantised.test_quantiser import cast_to_fp8
from tests.quantised.test_shares import experts_of
from tests.runner import Runner


def in_16_bits(folder, family, **online):
    """Saves the model that the formats' libraries are given, and returns it."""
    model = unquantised(folder, family)
    save_file(
        {n: x.bfloat16() for n, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    edit_config(folder, online_quant_config=online)
    return model


def asking(folder, **online):
    return read_fields(str(folder)) | {"online_quant_config": online}


@pytest.mark.parametrize(
    "family, target, preset, excluded",
    [
        ("llama", "ptpc_fp8", "FP8_DYNAMIC", "model.layers.1.mlp.down_proj"),
        *(
            pytest.param(family, *names, "re:.*kv_b_proj", marks=pytest.mark.slow)
            for family in ("deepseek_v3", "glm_moe_dsa")
            for names in (("ptpc_fp8", "FP8_DYNAMIC"), ("per_block_fp8", "FP8_BLOCK"))
        ),
    ],
)
def test_fp8_is_that_of_compressed_tensors(checkpoint, tmp_path, family, target, preset, excluded):
    in_16_bits(tmp_path, family, global_quant_config=target, exclude_layer=excluded)
    shutil.copy(checkpoint(family, preset, excluded) / "oracle.record", tmp_path)
    check(tmp_path)
    if family == "deepseek_v3" and target == "per_block_fp8":
        assert two_ranks_agree(tmp_path)


@pytest.mark.slow
def test_mxfp4_is_that_of_quark(tmp_path):
    shutil.copytree(with_quark.written() / with_quark.AT_LOAD, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, online_quant_config={"global_quant_config": "mxfp4"})
    check(tmp_path)
    assert two_ranks_agree(tmp_path)


@pytest.mark.slow
def test_mxfp8_is_torchs_cast(tmp_path):
    def cast(x):
        rows = x.float().reshape(-1, x.shape[-1])
        return cast_to_fp8(rows, 1, 32, power_of_two=True).view_as(x).to(x.dtype)

    model = in_16_bits(tmp_path, "deepseek_v3", global_quant_config="mxfp8")
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith("kv_b_proj"):
            module.weight.data = cast(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: cast(inputs[0]))
    record(tmp_path, model)
    check(tmp_path)
    assert two_ranks_agree(tmp_path)


@pytest.mark.parametrize("family", ["phi3", "granitemoe", "mixtral", "gpt_oss"])
def test_each_layout_of_weights(tmp_path, family):
    fields = asking(save(tmp_path, family, spread=0.06), global_quant_config="ptpc_fp8")
    wanted, found = (
        Runner(tmp_path, CpuBackend(), torch.float32, fields=each).logits(PROMPTS[0])
        for each in (None, fields)
    )
    error = divergences(wanted.log_softmax(-1), found.log_softmax(-1)).median()
    assert 1e-6 < error < 2**-8  # steps of a sixteenth, squared
    assert set(load(tmp_path, fields)[0].values()) == {"ptpc_fp8"}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 256}
    sizes |= {"q_lora_rank": 32, "v_head_dim": 32, "n_shared_experts": 1}
    return save(tmp_path_factory.mktemp("glm"), "glm_moe_dsa", **sizes)


@pytest.mark.parametrize("target", ["ptpc_fp8", "per_block_fp8", "mxfp4"])
def test_two_ranks_hold_the_weights_that_one_does(glm, target):
    fields = asking(glm, layer_quant_config={"*expert*": target})
    whole, second = (experts_of(glm, each, fields) for each in (None, ThreadRanks(1, "ab", None)))
    assert torch.equal(second.up.weight.dense(), whole.up.weight.dense()[:, 128:])
    assert torch.equal(second.down.weight.dense(), whole.down.weight.dense()[..., 128:])
    assert len(whole.up.weight) == fields["n_routed_experts"] + 1  # The shared one has joined them.


def load(folder, fields, device="meta"):
    """The format that each linear layer and expert is served in, and the log."""
    load_part, formats = Matrices.load_part, {}
    names = {(s.element, s.group): name for name, s in SCHEMES.items() if "128" not in name}

    def noted(matrices, name, *args, **kwargs):
        part = load_part(matrices, name, *args, **kwargs)
        formats[name] = names[part.element, part.group] if isinstance(part, Quantised) else "float"
        return part

    with patch.object(Matrices, "load_part", noted), logged() as lines:
        Runner(folder, ReferenceBackend(device), torch.float32, fields=fields)
    return formats, [line for line in lines if "config.json" not in line]


def by_kind(formats):
    """Of attention, the indexer, dense MLPs, routed experts and shared ones."""
    kinds = r"attn\.\w+\.weight", "indexer", r"mlp\.\w+_proj", r"\.experts", "shared"
    found = [{form for name, form in formats.items() if re.search(kind, name)} for kind in kinds]
    return " ".join("+".join(sorted(each)).removesuffix("_fp8") for each in found)


USUAL = ["lm_head", "model.embed_tokens", "*.mlp.gate"]
KIMI = [f"model.layers.*.self_attn.{x}_proj" for x in ("fused_qkv_a", "q_b", "kv_b", "o")]


@pytest.mark.parametrize(
    "default, layers, excluded, wanted, idle",
    [
        ("ptpc_fp8", {}, [*USUAL, "*expert*"], "ptpc ptpc ptpc float float", []),
        (
            "ptpc_fp8",
            {"model.layers.*.mlp.experts": "mxfp8"},
            USUAL,
            "ptpc ptpc ptpc mxfp8 ptpc",
            [],
        ),
        (
            "ptpc_fp8",
            {"*expert*": "mxfp4"},
            ["lm_head", "*.gate.*", "*shared_expert*"],
            "ptpc ptpc ptpc mxfp4 float",
            [],
        ),
        (
            "mxfp4",
            {},
            ["model.layers.*.self_attn.*", "model.layers.61.*", "lm_head"],
            "float float mxfp4 mxfp4 mxfp4",
            ["model.layers.61.*"],
        ),
        (
            " PTPC_FP8",
            {},
            ["model.layers.[0-2].mlp.*expert*", "vision_tower"],
            "ptpc ptpc ptpc float+ptpc float+ptpc",
            ["vision_tower"],
        ),
        ("", dict.fromkeys(KIMI, "ptpc_fp8"), [], "ptpc float float float float", [KIMI[2]]),
        (
            "per_block128_fp8",
            {"*attn*": "ptpc_fp8", "*.o_proj": "mxfp4", "lm_head": "mxfp4"},
            "re:indexer",
            "ptpc float per_block per_block per_block",
            ["*.o_proj", "lm_head"],
        ),
        (
            "ptpc_fp8",
            {},
            ["*.up_proj", "o_proj"],
            "ptpc ptpc float+ptpc ptpc float+ptpc",
            ["o_proj"],
        ),
    ],
)
def test_what_a_config_means(glm, default, layers, excluded, wanted, idle):
    online = {"global_quant_config": default, "layer_quant_config": layers}
    formats, (summary, *warnings) = load(glm, asking(glm, **online, exclude_layer=excluded))
    assert by_kind(formats) == wanted
    assert summary.startswith("atom: modules quantised at load: ")
    assert [re.fullmatch("atom: '(.*)' in .* has no effect: .*", x)[1] for x in warnings] == idle


def test_an_fp8_checkpoint_keeps_what_is_excluded_or_already_so(checkpoint):
    folder = checkpoint("glm_moe_dsa", "FP8_BLOCK")
    layers = {"*.experts": "per_block_fp8", "*shared*": "mxfp4"}
    online = {"global_quant_config": "ptpc_fp8", "exclude_layer": "*indexer*"}
    formats, (summary,) = load(folder, asking(folder, **online, layer_quant_config=layers), "cpu")
    assert by_kind(formats) == "ptpc per_block ptpc per_block mxfp4"
    assert "per_block" not in summary


def test_of_an_mxfp4_checkpoint_only_the_16_bit_layers_become_fp8(tmp_path):
    fields = asking(write_gpt_oss(tmp_path), global_quant_config="ptpc_fp8")
    formats, _ = load(tmp_path, fields)
    assert {form for name, form in formats.items() if "experts" in name} == {"mxfp4"}
    assert {form for name, form in formats.items() if "experts" not in name} == {"ptpc_fp8"}
    before, after = experts_of(tmp_path), experts_of(tmp_path, fields=fields)
    assert after.down.weight.element is Element.FP4 and after.down.weight.input_quant is None
    assert torch.equal(before.down.weight.codes, after.down.weight.codes)
    (logits,) = on_two_ranks(tmp_path, PROMPTS[:1], fields)
    assert logits.isfinite().all()
    _, (warning,) = load(
        tmp_path, asking(tmp_path, global_quant_config="mxfp4", exclude_layer="*attn")
    )
    assert "nothing was quantised at load" in warning


def test_a_width_that_mxfp4_cannot_take(tmp_path):
    fields = asking(save(tmp_path, "llama", intermediate_size=80), global_quant_config="mxfp4")
    with pytest.raises(AtomError, match=r"_proj has \d+ inputs, and MXFP4 takes groups of 32"):
        load(tmp_path, fields)
