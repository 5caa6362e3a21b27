"""What our model is given under either host is what the checkpoint and the operator meant."""

import ast
import json
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from tests import oracle
from tests.conftest import HOST
from tests.hosts.forks import starter
from tests.models.families import TOKENS, edit_config, save, save_multimodal
from tests.models.test_checkpoint import rewrite
from tests.runner import Runner

BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
STRETCHED = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e5, **YARN}}


def logits(folder, fields=None):
    return Runner(folder, CpuBackend(), torch.float32, fields=fields).logits(TOKENS)


def overriding(overrides):
    return f"{starter().OVERRIDES} {shlex.quote(json.dumps(overrides))}"


@pytest.mark.parametrize(
    "family, saved, overrides, meant",
    [
        ("llama", BASE, {"rope_scaling": {"rope_type": "yarn", **YARN}}, STRETCHED),
        ("glm4_moe", BASE, {"rope_parameters": {"type": "yarn", **YARN}}, STRETCHED),
        ("llama", STRETCHED, {"rope_scaling": None}, BASE),
        ("llama", {}, {"rope_theta": 1e5}, BASE),
        ("gemma3_text", {}, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        (
            "glm_moe_dsa",
            {"index_topk_freq": 1},
            {"use_index_cache": True, "index_topk_freq": 4},
            {"index_topk_freq": 4},
        ),
    ],
)
def test_an_override_acts_as_an_edit(in_host, tmp_path, family, saved, overrides, meant):
    # Published configs leave out this list, which transformers derives.
    edit_config(save(tmp_path, family, **saved), indexer_types=None)
    before = logits(tmp_path)
    fields, _ = in_host(starter().served_model, tmp_path, overriding(overrides))
    edit_config(tmp_path, **meant)
    wanted = oracle.logits(oracle.load(tmp_path), TOKENS)
    torch.testing.assert_close(logits(tmp_path, fields), wanted, atol=1e-4, rtol=0)
    assert (before - wanted).abs().max() > 0.01


def test_a_malformed_value_is_refused_before_the_engine_starts(in_host, tmp_path):
    with pytest.raises(AtomError, match="rope_theta='10000' is not a number"):
        in_host(
            starter().served_model, save(tmp_path, "llama"), overriding({"rope_theta": "10000"})
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_config_with_no_dtype_takes_the_stored_one(in_host, tmp_path, dtype):
    edit_config(save(tmp_path, "gpt_oss"), dtype=None)
    tensors = load_file(tmp_path / "model.safetensors")
    mixed = {name: x.to(dtype if x.ndim > 1 else x.dtype, copy=True) for name, x in tensors.items()}
    save_file(mixed, tmp_path / "model.safetensors")
    assert in_host(starter().served_model, tmp_path)[1] == dtype


@pytest.mark.parametrize("machine", ["in_host", "on_rocm"])
def test_gpt_oss_as_it_is_published_is_not_served_in_fp16(request, machine, tmp_path):
    """It overflows there. Its config names a format and no dtype, and most of it is bytes."""
    tensors = load_file(save(tmp_path, "gpt_oss") / "model.safetensors")
    stored = {n: x.byte() if n.endswith("_proj") else x.bfloat16() for n, x in tensors.items()}
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, dtype=None, quantization_config={"quant_method": "mxfp4"})
    assert request.getfixturevalue(machine)(starter().served_model, tmp_path)[1] == torch.bfloat16


def test_a_tied_table_may_be_stored_as_the_head_alone(in_host, tmp_path):
    wanted = logits(save(tmp_path, "llama", tie_word_embeddings=True))
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].clone()
    rewrite(tmp_path, {"model.embed_tokens.weight": None, "lm_head.weight": table})
    assert torch.equal(logits(tmp_path, in_host(starter().served_model, tmp_path)[0]), wanted)


@pytest.mark.parametrize("wrapper, family", [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
def test_of_a_multimodal_model_we_get_the_text_part(in_host, tmp_path, wrapper, family):
    save_multimodal(tmp_path, wrapper, family)
    fields, _ = in_host(starter().served_model, tmp_path)
    assert torch.equal(logits(tmp_path, fields), logits(tmp_path))


def test_a_config_that_lists_no_architectures(in_host, tmp_path):
    edit_config(save(tmp_path, "llama"), architectures=None)
    with pytest.raises(AtomError, match=r'add "architectures": \["LlamaForCausalLM"\]'):
        in_host(starter().served_model, tmp_path)


# The host's files for each family. For Qwen2, vLLM runs transformers' model.
HOSTS_FILES = {
    **{name: [name] for name in ("llama", "qwen2", "qwen3", "mixtral", "qwen3_moe", "granitemoe")},
    **{name: [name] for name in ("glm4_moe", "gpt_oss", "granite", "gemma2", "minimax_m2")},
    "gemma3_text": ["gemma3", "gemma3_causal"],
    "ministral3": ["ministral3", "mistral", "llama"],
    "phi3": ["phi3", "llama"],
    "mistral": ["mistral", "llama"],
    "glm_moe_dsa": ["deepseek_v2"],
}
# What those files take from a config that is no option of the model's maths.
NOT_OPTIONS = """
    __class__ get_text_config architectures model_type dtype pad_token_id vision_config
    target_layer_count target_hidden_size original_num_attention_heads original_intermediate_size
    _name_or_path use_cache routing_method_type moe_router_dtype ada_rms_norm_t_cond_dim
    _attn_implementation attention_dropout
"""


def keys_read_in(path):
    def is_config(node):
        return ast.unparse(node).rpartition(".")[2] in ("config", "hf_config", "hf_text_config")

    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Attribute(value=owner, attr=key) if is_config(owner):
                yield key
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=key), *_]
            ) if is_config(owner):
                yield key


@pytest.mark.parametrize("family", HOSTS_FILES)
def test_we_read_each_key_that_the_hosts_own_model_reads(tmp_path, family):
    """So that it is served or refused. This fails when a host's model gains an option."""
    folder = Path(find_spec(HOST).origin).parent / starter().MODELS
    files = [path for name in HOSTS_FILES[family] if (path := folder / f"{name}.py").exists()]
    in_transformers = Path(transformers.__file__).parent / f"models/{family}/modeling_{family}.py"
    theirs = {key for path in files or [in_transformers] for key in keys_read_in(path)}
    assert "hidden_size" in theirs
    config = Runner(save(tmp_path, family), CpuBackend(), torch.float32).model.family.config
    assert [
        key for key in sorted(theirs - set(NOT_OPTIONS.split())) if not config.was_read(key)
    ] == []
