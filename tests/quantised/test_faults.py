"""A quantised checkpoint that is damaged, or in a format that is not ours, is refused by name."""

import json
import shutil

import pytest
import torch

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.formats import ForeignFormat, Scheme, read_format
from tests.hosts.quantised_configs import AWQ, GPTQ
from tests.models.test_checkpoint import UP, refused, rewrite
from tests.models.test_families import ThreadRanks
from tests.quantised import with_compressed_tensors
from tests.runner import Runner

MODULE = UP.removesuffix(".weight")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return with_compressed_tensors.write(tmp_path_factory.mktemp("fp8"), "llama", "FP8")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def change_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({f"{UP}_scale": None}, f"lacks {UP}_scale"),
        ({f"{MODULE}.input_scale": None}, f"lacks the tensor {MODULE}.input_scale"),
        ({f"{UP}_scale": torch.ones(3)}, rf"{UP}_scale has shape \[3\]"),
        ({f"{UP}_scale": torch.ones(1, dtype=torch.int8)}, f"{UP}_scale is I8"),
        ({f"{UP}_scale": torch.zeros(1) / 0}, f"{UP}_scale holds a scale that"),
        ({f"{MODULE}.input_scale": torch.zeros(1)}, "input_scale holds a scale that"),
        ({UP: torch.zeros(256, 128).to(torch.float8_e5m2)}, f"{UP} is F8_E5M2"),
        ({UP: torch.zeros(256, 128)}, "quantised alike"),
        ({f"{UP}_zero_point": torch.ones(1)}, f"does not explain: {UP}_zero_point"),
    ],
)
def test_a_wrong_tensor(folder, changes, cause):
    rewrite(folder, changes)
    refused(folder, cause)


def test_an_excluded_layer_that_is_quantised(folder):
    change_config(folder, ignore=[MODULE])
    refused(folder, f"{UP} is F8_E4M3, but the config implies a float")


def test_ranks_that_would_split_a_group(tmp_path):
    with_compressed_tensors.write(tmp_path, "llama", "FP8_BLOCK")
    with pytest.raises(AtomError, match="o_proj is quantised in groups of 128"):
        Runner(tmp_path, CpuBackend(), torch.float32, ranks=ThreadRanks(0, "abcd", None))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel", **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": group},
    }


def compressed_int4(**group):
    fields = compressed(num_bits=4)
    fields["config_groups"]["0"] |= group
    return fields


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


CHANNELS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False}
TOKENS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True}
OLD_TOKENS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "axis": 1, "dynamic": True}


@pytest.mark.parametrize(
    "changes",
    [
        {"algo_config": {"name": "awq", "scaling_layers": []}},
        {"algo_config": [{"name": "autosmoothquant"}, {"name": "gptq"}]},
        {"algo_config": {"name": "quarot", "online_had": False}},
        {"algo_config": [{"name": "quarot", "r1": True, "r3": False, "r4": False}]},
        dict.fromkeys(["algo_config", "exclude", "layer_quant_config", "layer_type_quant_config"]),
        {"global_quant_config": {"weight": CHANNELS, "input_tensors": OLD_TOKENS}},
        {"global_quant_config": {"weight": [CHANNELS], "input_tensors": [TOKENS]}},
    ],
)
def test_each_release_of_quark_may_spell_a_config_its_own_way(changes):
    layer = {"weight": CHANNELS, "input_tensors": TOKENS}
    fields = {"quant_method": "quark", "global_quant_config": layer} | changes
    assert read_format(fields).scheme(MODULE) == Scheme(
        Element.FP8, (1,), None, InputQuant(Element.FP8)
    )


@pytest.mark.parametrize(
    "fields, name",
    [
        (AWQ | {"version": "GEMV"}, "awq with version='gemv'"),
        (AWQ | {"version": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"pack_method": "order"}, "pack_method='order'"),
        (AWQ | {"dynamic": {"lm_head": {"bits": 8}}}, "awq for lm_head with bits=8"),
        ({"quant_method": "gptq"}, "gptq with bits=None"),
        (GPTQ | {"bits": 8}, "gptq with bits=8"),
        (GPTQ | {"group_size": 16}, "gptq in groups of 16"),
        (GPTQ | {"sym": "false"}, "sym='false'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "format='gptq' and checkpoint"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation='hadamard'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 3}}}, "mlp with bits=3"),
        (GPTQ | {"dynamic": {"x": {"bits": 8, "desc_act": True}}}, "bits=8 and desc_act"),
        (GPTQ | {"dynamic": {"x": {"bits": 8, "sym": False}}}, "bits=8 and zero points"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "groups of 16"),
        (compressed(num_bits=2), "pack-quantized with num_bits=2"),
        (compressed(num_bits=4, type="float"), "type='float'"),
        (compressed(num_bits=4, strategy="tensor"), "strategy='tensor'"),
        (compressed(num_bits=4) | {"format": "marlin-24"}, "format='marlin-24'"),
        (compressed_int4(input_activations={"num_bits": 8}), "INT4 with quantised activations"),
        (compressed_int4(targets=["Embedding"]), "INT4 on Embedding"),
        (compressed(symmetric=False), "symmetric=False"),
        (compressed(actorder="group"), "actorder"),
        (quark(dtype="int2"), "int2"),
        (quark(dtype="int4", qscheme="per_tensor"), "int4 with qscheme='per_tensor'"),
        (quark(dtype="uint4", zero_point_type="float32"), "zero_point_type='float32'"),
        (quark(dtype="fp4", group_size=16), "group_size=16"),
        (quark(**CHANNELS) | {"algo_config": [{"name": "rotation"}]}, "rotations"),
        (quark(**CHANNELS) | {"algo_config": {"name": "quarot", "online_had": True}}, "rotations"),
        (quark(**CHANNELS) | {"algo_config": [{"name": "quarot", "r3": False}]}, "rotations"),
        (quark(**CHANNELS) | {"algo_config": [{"name": "svdquant"}]}, "algorithm svdquant"),
        (quark(dtype="fp8_e4m3", qscheme="per_channel", axis=1), "ch_axis=1"),
        (quark() | {"global_quant_config": {"weight": [CHANNELS] * 2}}, "several stages"),
    ],
)
def test_a_format_that_is_not_ours(fields, name):
    with pytest.raises(ForeignFormat, match=name):
        read_format(fields)


@pytest.mark.parametrize(
    "fields",
    [
        "fp8",
        {"quant_method": "quark"},
        {"quant_method": "fp8", "ignored_layers": "lm_head"},
        compressed() | {"ignore": ["re:("]},
    ],
)
def test_a_malformed_config(fields):
    with pytest.raises(AtomError, match="quantization_config is malformed"):
        read_format(fields)
