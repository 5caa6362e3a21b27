"""Small models that between them have every kind of op, at the least sizes that AITER takes."""

import functools
from dataclasses import dataclass, field

import torch

from atom_plugin.contract import Mesh, TensorParallelGroup
from atom_plugin.kernels.aiter.all_reduce import AiterAllReduceNorm
from tests.gpu.graphs import recorder
from tests.gpu.stand_ins.all_reduce import CustomAllreduce
from tests.models.families import edit_config, save

_DENSE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
_GQA = _DENSE | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
_EXPERTS = _GQA | {"num_local_experts": 4, "num_experts_per_tok": 2}
_OSS = _EXPERTS | {"head_dim": 64, "num_hidden_layers": 2, "swiglu_limit": 7.0}
_LATENT = _DENSE | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
_LATENT |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
_ROUTED = {"first_k_dense_replace": 0, "moe_intermediate_size": 256, "n_routed_experts": 4}
_ROUTED |= {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
_SPARSE = _LATENT | {"index_head_dim": 128, "index_topk": 32}
_SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


class _Twins(TensorParallelGroup):
    """The first of two ranks, whose twin holds the same numbers."""

    size = 2

    def all_reduce(self, x):
        return recorder.launch("all_reduce", torch.add, x, x)

    def all_gather(self, x):
        return recorder.launch("all_gather", lambda own: torch.cat([own, own], dim=1), x)


class _FusingTwins(_Twins):
    def all_reduce_norm(self, like):
        aiters = CustomAllreduce(self)
        fused = aiters.custom_fused_ar_rms
        aiters.custom_fused_ar_rms = functools.partial(recorder.launch, fused.__name__, fused)
        return AiterAllReduceNorm(aiters, self.all_reduce, like)


@dataclass(frozen=True)
class SmallModel:
    family: str
    sizes: dict
    config: dict = field(default_factory=dict)  # added to config.json
    fp8_cache: bool = False
    mesh: Mesh = field(default_factory=Mesh)
    graph_size: int = 4

    def save(self, folder):
        return edit_config(save(folder, self.family, spread=0.08, **self.sizes), **self.config)


def _quantised(weight_format):
    return {"online_quant_config": {"global_quant_config": weight_format}}


TINY = SmallModel("llama", _SMALL | {"head_dim": 16}, graph_size=2)
MODELS = {
    "dense": SmallModel("llama", _GQA),
    "fp8 cache": SmallModel("qwen3", _GQA, fp8_cache=True, graph_size=2),
    "window and sinks": SmallModel("gpt_oss", _OSS),
    "fp8 experts": SmallModel("mixtral", _EXPERTS, _quantised("ptpc_fp8")),
    "mxfp4 experts": SmallModel("mixtral", _EXPERTS, _quantised("mxfp4")),
    "latent": SmallModel("deepseek_v3", _LATENT | _ROUTED),
    "fp8 latent": SmallModel(
        "deepseek_v3", _LATENT | _ROUTED, _quantised("per_block_fp8"), fp8_cache=True
    ),
    "sparse": SmallModel("deepseek_v32", _SPARSE),
    "int8": SmallModel("llama", _GQA, {"quantization_config": {"quant_method": "atom_int8"}}),
    "soft cap": SmallModel("gemma2", _SMALL | {"num_hidden_layers": 2}),
    "scaled queries": SmallModel("ministral3", _SMALL),
    "two ranks": SmallModel("minimax_m2", {"num_hidden_layers": 1}, mesh=Mesh(_Twins())),
    "fused all-reduce": SmallModel("llama", _SMALL, mesh=Mesh(_FusingTwins())),
    "shared by replicas": SmallModel(
        "deepseek_v3", _LATENT | _ROUTED, mesh=Mesh(replicas_group=_Twins(), ep_size=2)
    ),
}
