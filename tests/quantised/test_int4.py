"""Whole models in each INT4 format, against what that format's library makes of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from atom_plugin.cli import meta_model
from atom_plugin.contract import Limits, Mesh
from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source
from tests.hosts.forks import logged
from tests.hosts.quantised_configs import AWQ, GPTQ
from tests.models.families import edit_config
from tests.models.test_checkpoint import refused, rewrite
from tests.quantised import respelling, with_gptqmodel, with_quark
from tests.quantised.models import PROMPTS, divergences, recorded
from tests.quantised.test_faults import MODULE, change_config
from tests.quantised.test_formats import check, on_ranks
from tests.quantised.ties import EXACT
from tests.quantised.with_compressed_tensors import write_int4
from tests.runner import Runner

START = PROMPTS[0][:24]
ASYMMETRIC = GPTQ | {"sym": False}
KIMI = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its head is quantised too."""
    folder, sizes = tmp_path_factory.mktemp("llama"), {
        "tie_word_embeddings": False,
        "vocab_size": 264,
    }
    return write_int4(folder, "llama", [], sizes, group_size=128, symmetric=False)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    sizes = {"vocab_size": 264, "moe_intermediate_size": 384, "n_shared_experts": 1}
    return write_int4(
        tmp_path_factory.mktemp("deepseek"), "deepseek_v3", sizes=sizes, group_size=128
    )


@pytest.fixture
def gptq(llama, tmp_path):
    return respelling.respelt(llama, tmp_path, respelling.gptq, **ASYMMETRIC)


def logits(folder, **fields):
    fields = read_fields(str(folder)) | fields
    return Runner(folder, CpuBackend(), torch.float32, fields=fields).logits(START)


def check_ranks(folder, *sizes, wanted=None):
    """The C kernels hold inputs in 16 bits, so they get the bound that they have under INT8."""
    oracle, own = recorded(folder)
    wanted = oracle[: len(START)] if wanted is None else wanted
    for size in sizes:
        (found,) = on_ranks(size, folder, [START], backend=ReferenceBackend)
        torch.testing.assert_close(found.log_softmax(-1), wanted, atol=EXACT, rtol=0)
    (found,) = on_ranks(sizes[-1], folder, [START])
    errors = divergences(*(each.double().log_softmax(-1) for each in (wanted, found)))
    assert errors.max() <= own.quantile(0.05) / 100


def test_compressed_tensors_with_zero_points(llama):
    """On four ranks, each has half a group of o_proj and of down_proj."""
    check(llama)
    check_ranks(llama, 4)


def test_compressed_tensors_experts(deepseek):
    """Their three groups go to two ranks as one and a half each, and to four as 96 inputs."""
    check(deepseek)
    check_ranks(deepseek, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, options",
    [
        ("deepseek_v3", {"ignore": KIMI, "group_size": 32}),
        ("glm_moe_dsa", {"ignore": ["lm_head", "re:.*weights_proj"], "group_size": 64}),
        ("phi3", {"strategy": "channel", "symmetric": False}),
        ("gemma3_text", {"ignore": [], "group_size": 32, "symmetric": False}),
        ("llama", {"strategy": "channel", "sizes": {"intermediate_size": 101}}),
    ],
)
def test_compressed_tensors(tmp_path, family, options):
    check(write_int4(tmp_path, family, **options))
    check_ranks(tmp_path, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*with_gptqmodel.CHECKPOINTS, with_gptqmodel.COMPRESSED])
def test_gptqmodel(name):
    check(folder := with_gptqmodel.written() / name)
    if name == "gptq-overrides":  # Its module of 8 bits has two groups, which cannot be split.
        check_ranks(folder, 2)
        with pytest.raises(AtomError, match="down_proj is quantised in groups of 128"):
            check_ranks(folder, 8)
    else:
        check_ranks(folder, 2, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", with_quark.INT4)
def test_quark(name):
    check(folder := with_quark.written() / name)
    check_ranks(folder, 2)


@pytest.mark.parametrize(
    "layout, method",
    [
        (respelling.gptq, ASYMMETRIC | {"desc_act": True, "static_groups": True}),
        (respelling.gptq_v2, ASYMMETRIC | {"checkpoint_format": "gptq_v2"}),
        (respelling.awq, AWQ),
        (
            respelling.awq,
            {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 128, "version": "GEMM"},
        ),
    ],
)
def test_the_same_codes_in_another_layout(llama, tmp_path, layout, method):
    check_ranks(respelling.respelt(llama, tmp_path, layout, **method), 2)


@pytest.mark.parametrize("model, method", [("llama", ASYMMETRIC), ("deepseek", GPTQ)])
def test_act_order(request, tmp_path, model, method):
    source, method = request.getfixturevalue(model), method | {"desc_act": True}
    floats = respelling.respelt(source, tmp_path / "floats", respelling.floats_in_act_order)
    folder = respelling.respelt(source, tmp_path / "gptq", respelling.gptq_in_act_order, **method)
    check_ranks(folder, 1, 4, wanted=logits(floats).log_softmax(-1))


def test_autogptqs_spare_biases_and_missing_g_idx(gptq):
    wanted = logits(gptq)
    rewrite(gptq, {f"{MODULE}.bias": torch.zeros(256), f"{MODULE}.g_idx": None})
    assert torch.equal(logits(gptq), wanted)
    change_config(gptq, desc_act=True)
    refused(gptq, f"lacks the tensor {MODULE}.g_idx")


def test_formats_at_load_leave_int4_as_it_is(llama):
    with logged() as lines:
        found = logits(llama, online_quant_config={"global_quant_config": "mxfp4"})
    assert torch.equal(found, logits(llama))
    assert any("nothing was quantised at load" in line for line in lines)


def groups(*values):
    return torch.tensor(values, dtype=torch.int32).repeat(256 // len(values))


DOWN = MODULE.replace("up_proj", "down_proj")


@pytest.mark.parametrize(
    "part, tensor, cause",
    [
        ("scales", None, "lacks the tensor {}"),
        ("scales", torch.ones(128, 2), r"{} has shape \[128, 2\].* \[2, 128\]"),
        ("scales", torch.ones(2, 128, dtype=torch.int8), "{} is I8"),
        ("scales", torch.ones(2, 128) / 0, "{} holds a scale that is not finite"),
        ("qzeros", None, "lacks the tensor {}"),
        ("qzeros", torch.ones(2, 128, dtype=torch.int32), r"{} has shape \[2, 128\].* \[2, 16\]"),
        ("qzeros", torch.ones(2, 16), "{} is F32"),
        ("qweight", torch.ones(256, 16, dtype=torch.int32), r"{} has shape \[256, 16\]"),
        ("g_idx", groups(0, 1)[:128], r"{} has shape \[128\]"),
        ("g_idx", groups(0, 2), "{} names the groups 0 to 2"),
        ("g_idx", groups(-1, 1), "{} names the groups -1 to 1"),
        ("g_idx", groups(0, 0, 0, 1), "{} does not put 128 inputs in each group"),
        ("bias", torch.ones(128), "does not explain: {}"),
    ],
)
def test_a_wrong_tensor(gptq, part, tensor, cause):
    rewrite(gptq, {f"{DOWN}.{part}": tensor})
    refused(gptq, cause.format(f"{DOWN}.{part}"))


def test_a_wrong_zero_point_in_compressed_tensors(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, {f"{DOWN}.weight_zero_point": torch.zeros(128, 2, dtype=torch.int32)})
    refused(tmp_path, rf"{DOWN}.weight_zero_point has shape \[128, 2\].* \[16, 2\]")


def test_zero_points_that_a_symmetric_config_denies(gptq):
    change_config(gptq, sym=True)
    refused(gptq, "qzeros holds a zero point off the middle code")


def test_a_gate_and_its_partner_in_different_orders(deepseek, tmp_path):
    """Its hidden size is one group, so they are made two."""
    respelling.respelt(deepseek, tmp_path, respelling.gptq, **GPTQ)
    tensors, mlp = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp"
    change_config(tmp_path, dynamic={rf"{mlp}\.(gate|up)_proj": {"group_size": 64}})
    changes = {}
    for module, g_idx in ("gate_proj", groups(0, 1)), ("up_proj", groups(1, 0)):
        changes[f"{mlp}.{module}.g_idx"] = g_idx[:128]
        for name in (f"{mlp}.{module}.{part}" for part in ("scales", "qzeros")):
            changes[name] = tensors[name].repeat(2, 1)
    rewrite(tmp_path, changes)
    refused(tmp_path, f"{mlp}.gate_proj and up_proj are run as one.* in one act-order")


def test_a_config_that_is_only_in_a_file_of_its_own(gptq):
    (gptq / "quantize_config.json").write_text(json.dumps(ASYMMETRIC))
    refused(edit_config(gptq, quantization_config=None), "is in AWQ or GPTQ.* quantize_config.json")


@pytest.mark.parametrize("has_files", [True, False])
def test_the_meta_device(deepseek, tmp_path, has_files):
    method = GPTQ | {"desc_act": True}
    folder = str(respelling.respelt(deepseek, tmp_path, respelling.gptq_in_act_order, **method))
    source = Source.at(folder, read_fields(folder))
    built = meta_model.build(
        source if has_files else Source(source.fields, None),
        torch.bfloat16,
        meta_model.reference_backend(),
        Limits(1, 1, 1),
        Mesh(meta_model.Rank(1, 2)),
    )
    stored = sum(each.elements * each.itemsize for each in source.index.values())
    assert built.weight_format == "int4" and 0.4 < built.weight_bytes / stored < 0.8
