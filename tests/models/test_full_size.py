"""The real models load on the meta device, so that a first real load fails on no name or shape.

The hub's copies were out of reach. GLM-5's fields, names and shapes are those of a published
listing of GLM-5.1, with the fields that 5.2 adds. The others' fields are transformers' defaults
or follow published copies of config.json. Their names are those of transformers' modules.
Scales are laid out as Quark and compressed-tensors write them for the miniatures.
"""

import re

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from atom_plugin.contract import Limits, Mesh, TensorParallelGroup
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.models.loading import Source, load_model
from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.index import Stored

pytestmark = pytest.mark.slow

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_V2 = {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "max_position_embeddings": 163840}
_V2["rope_scaling"] = {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707}
_V3 = {"max_position_embeddings": 163840, "num_nextn_predict_layers": 1}
_V3["rope_scaling"] = {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
_GLM = {"num_nextn_predict_layers": 1, "indexer_rope_interleave": True, "rope_interleave": True}
_GLM_52 = {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_share_for_mtp_iteration": True}
_GLM_52["max_position_embeddings"] = 1048576

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_FP4_INPUTS = {**_FP4, "is_dynamic": True, "scale_calculation_mode": "even"}
MXFP4 = {
    "quant_method": "quark",
    "global_quant_config": {"weight": _FP4, "input_tensors": _FP4_INPUTS},
    "exclude": [
        "*self_attn*",
        "*mlp.gate",
        "*lm_head",
        "*mlp.gate_proj",
        "*mlp.up_proj",
        "*mlp.down_proj",
    ],
}

# Model type, fields, format, and billions of parameters as published, without the MTP layer.
MODELS = {
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        {**_V2, "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408}
        | {"num_hidden_layers": 27, "num_attention_heads": 16, "q_lora_rank": None},
        None,
        16,
    ),
    "DeepSeek-V2": (
        "deepseek_v2",
        {**_V2, "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536}
        | {"num_hidden_layers": 60, "num_attention_heads": 128, "n_routed_experts": 160}
        | {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
        None,
        236,
    ),
    "DeepSeek-V3": ("deepseek_v3", _V3, FP8, 671),
    "DeepSeek-V3.2": ("deepseek_v32", _V3, FP8 | {"scale_fmt": "ue8m0"}, 672),
    "Kimi-K2": (
        "deepseek_v3",
        {**_V3, "n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "vocab_size": 163840}
        | {"num_nextn_predict_layers": 0},
        FP8,
        1026,
    ),
    "GLM-5": ("glm_moe_dsa", _GLM, None, 744),
    "GLM-5.2-MXFP4": ("glm_moe_dsa", _GLM | _GLM_52, MXFP4, 743),
}


def published_shapes(config):
    """With the experts one by one."""
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {}
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        if not owner.endswith(".experts"):
            shapes[name] = tuple(tensor.shape)
            continue
        count, outputs, inputs = tensor.shape
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        names = (f"{owner}.{e}.{each}.weight" for e in range(count) for each in parts)
        shapes |= dict.fromkeys(names, (outputs // len(parts), inputs))
    return shapes


def stored(shapes, method):
    index = {}
    for name, shape in shapes.items():
        index[name] = Stored(shape, "BF16")
        linear = (
            any(word in name for word in ("_proj", ".wq_b", ".wk.", ".w1.", ".w2.", ".w3."))
            and "weights_" not in name
        )
        if method is MXFP4 and "experts." in name:
            index[name] = Stored((shape[0], shape[1] // 2), "U8")
            index[f"{name}_scale"] = Stored((shape[0], shape[1] // 32), "U8")
        elif method and method is not MXFP4 and linear:
            index[name] = Stored(shape, "F8_E4M3")
            index[f"{name}_scale_inv"] = Stored(tuple(-(-n // 128) for n in shape), "F32")
    return index


class LastOfEight(TensorParallelGroup):
    rank, size = 7, 8


@pytest.mark.parametrize("name", MODELS)
def test_it_loads(name, monkeypatch):
    kind, fields, method, billions = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **fields)
    index = stored(shapes := published_shapes(config), method)
    assert round(sum(Stored(shape, "").elements for shape in shapes.values()) / 1e9) == billions
    last, extra = (f"model.layers.{config.num_hidden_layers - n}." for n in (1, 0))
    mtp = {n.replace(last, extra): each for n, each in index.items() if n.startswith(last)}
    mtp[f"{extra}eh_proj.weight"] = Stored((config.hidden_size, 2 * config.hidden_size), "BF16")
    mtp = mtp if fields.get("num_nextn_predict_layers") else {}

    read, view = set(), Checkpoint.view
    monkeypatch.setattr(Checkpoint, "view", lambda *a, **k: read.add(a[1]) or view(*a, **k))
    architecture = type(config).__name__.replace("Config", "ForCausalLM")
    given = config.to_dict() | {"quantization_config": method, "architectures": [architecture]}
    limits, backend = Limits(16384, 256, config.max_position_embeddings), ReferenceBackend("meta")
    with torch.device("meta"):
        model = load_model(
            Source(given, index | mtp), torch.bfloat16, backend, limits, Mesh(LastOfEight())
        )
    assert read == set(index)
    indexers = sum(name.endswith("indexer.wk.weight") for name in shapes)
    least = 2 * (576 * config.num_hidden_layers + 128 * indexers)
    assert sum(state.spec.bytes_per_token for state in model.state.values()) == least


# Fields that are not transformers' defaults, and billions of parameters as published.
WITHOUT_LATENTS = {
    "gemma2": ({}, 2.6),
    "gemma3_text": (
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
        3.9,
    ),
    "phi3": ({}, 3.8),
    "ministral3": ({}, 8.5),
    "minimax_m2": ({"rotary_dim": 64}, 228.7),
}


@pytest.mark.parametrize("kind", WITHOUT_LATENTS)
def test_another_family_loads(kind):
    fields, billions = WITHOUT_LATENTS[kind]
    config = transformers.AutoConfig.for_model(kind, **fields)
    shapes = published_shapes(config)
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    assert round(sum(Stored(shape, "").elements for shape in shapes.values()) / 1e9, 1) == billions
    if kind == "minimax_m2":
        shapes = {as_mixtral_spells_it(name): shape for name, shape in shapes.items()}
    method = FP8 | {"fmt": "float8_e4m3fn"} if kind == "minimax_m2" else None
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    given = config.to_dict() | {"quantization_config": method, "architectures": [architecture]}
    source, limits = Source(given, stored(shapes, method)), Limits(16384, 256, 4096)
    with torch.device("meta"):
        model = load_model(
            source, torch.bfloat16, ReferenceBackend("meta"), limits, Mesh(LastOfEight())
        )
    assert len(model.state) == config.num_hidden_layers


_QWEN_3_5 = {"vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 60}
_QWEN_3_5 |= {"num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 512}
_QWEN_3_5 |= {"num_experts_per_tok": 10, "moe_intermediate_size": 1024}
_QWEN_3_5["shared_expert_intermediate_size"] = 1024
_DENSE_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
_DENSE_27B |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}


@pytest.mark.parametrize(
    "kind, fields, method, billions",
    [
        ("qwen3_next", {}, FP8, 80),
        ("qwen3_5_text", _DENSE_27B, None, 27),
        ("qwen3_5_moe_text", _QWEN_3_5, FP8, 396),
        ("qwen3_5_moe_text", _QWEN_3_5, MXFP4, 396),
    ],
)
def test_a_hybrid_loads(kind, fields, method, billions):
    config = transformers.AutoConfig.for_model(kind, **fields)
    shapes = published_shapes(config)
    assert round(sum(Stored(shape, "").elements for shape in shapes.values()) / 1e9) == billions
    small = {name: shapes.pop(name) for name in list(shapes) if re.search("in_proj_[ab]", name)}
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    given = config.to_dict() | {"quantization_config": method, "architectures": [architecture]}
    source = Source(given, stored(shapes, method) | stored(small, None))
    ranks = LastOfEight() if billions > 300 else TensorParallelGroup()
    with torch.device("meta"):
        model = load_model(
            source, torch.bfloat16, ReferenceBackend("meta"), Limits(16384, 256, 4096), Mesh(ranks)
        )
    assert len(model.recurrent_state) == 3 * len(model.state) == config.num_hidden_layers * 3 // 4


def as_mixtral_spells_it(name):
    for theirs, ours in {
        "w1": "gate_proj",
        "w3": "up_proj",
        "w2": "down_proj",
        "block_sparse_moe": "mlp",
    }.items():
        name = name.replace(ours, theirs)
    return name
