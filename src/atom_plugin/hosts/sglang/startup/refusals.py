"""The flags and models that we refuse under SGLang."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs

from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.flags import SAFETENSORS_LOADERS, spelt
from atom_plugin.hosts.hand_over import is_our_hybrid, is_ours
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.hosts.sglang.startup import hybrids, parallelism, uses
from atom_plugin.models.config_file import takes_images

# Each of these fields of ServerArgs must keep its default, or have a value in _HARMLESS.
FLAGS = {
    Feature.BATCH_OVERLAP: ["enable_two_batch_overlap", "enable_single_batch_overlap"],
    Feature.EXPERT_BALANCING: ["enable_eplb", "elastic_ep_backend", "moe_dp_size", "dwdp_size"],
    Feature.ALL_TO_ALL: ["moe_a2a_backend"],
    Feature.CONTEXT_PARALLEL: [
        "attn_cp_size",
        "dcp_size",
        "enable_prefill_cp",
        "enable_kv_cache_sharding",
        "enable_layernorm_sp",
    ],
    Feature.EXECUTOR: ["use_ray"],
    Feature.KV_TRANSFER: [
        "disaggregation_decode_enable_offload_kvcache",
        "enable_pd_role_switch",
        "enable_hierarchical_cache",
        "hicache_storage_backend",
        "enable_lmcache",
        "enable_flexkv",
        "enable_hisparse",
        "enable_unified_cache_external_linker",
    ],
    Feature.KV_DTYPE: ["kv_cache_dtype", "quantization_param_path"],
    Feature.KV_LAYOUT: [
        "enable_unified_memory",
        "enable_page_major_kv_layout",
        "kv_canary",
        "prefill_only_disable_kv_cache",
    ],
    Feature.QUANTISATION: ["modelopt_quant", "quantize_and_serve"],
    Feature.TOWER_OPTIONS: ["encoder_only", "language_only"],
    Feature.DIFFUSION: ["dllm_algorithm"],
    Feature.FRONT_END: ["tokenizer_worker_num"],
    Feature.ATTENTION_VARIANT: ["enable_mis"],
    Feature.MODEL_IMPLEMENTATION: ["model_impl"],
    Feature.DETERMINISTIC_MODE: ["enable_deterministic_inference", "rl_on_policy_target"],
    Feature.LOGITS_PROCESSORS: ["enable_custom_logit_processor"],
    Feature.WATERMARKING: ["enable_watermark"],
    Feature.LAYER_OUTPUTS: [
        "enable_return_aux_hidden_states",
        "forward_hooks",
        "enable_return_routed_experts",
        "enable_return_indexer_topk",
        "debug_tensor_dump_output_folder",
    ],
    Feature.SLEEP: ["enable_memory_saver", "enable_weights_cpu_backup"],
    Feature.WEIGHT_UPDATES: ["checkpoint_engine_wait_weights_before_ready"],
    Feature.WEIGHT_OFFLOAD: [
        "cpu_offload_gb",
        "offload_group_size",
        "enable_paged_experts",
        "kt_weight_path",
    ],
    Feature.LOAD_FORMAT: [
        "load_format",
        "weight_cache_mode",
        "startup_weight_load_mode",
        "model_checksum",
    ],
}
if seams.BEFORE_1_0:
    FLAGS[Feature.MULTIPLEXING] = ["enable_pdmux"]
else:
    FLAGS[Feature.MODEL_IMPLEMENTATION] += ["training_free_loop"]
    FLAGS[Feature.SLEEP] += ["checkpoint_prepare_on_startup"]

_BF16 = ("bf16", "bfloat16")
_HARMLESS = {
    "load_format": ("safetensors", *SAFETENSORS_LOADERS),
    "model_impl": ("sglang",),
    "moe_a2a_backend": ("none",),
    "kv_cache_dtype": ("fp8_e4m3", *_BF16),
}


def install() -> None:
    HOST.check(seams.server_field(name) for names in FLAGS.values() for name in names)


def unschedulable(resolved: Any) -> str:
    """The flags with which a model of SGLang's own cannot have our scheduler."""
    asked = {
        "--pp-size": resolved.pp_size > 1,
        "--dp-size": resolved.dp_size > 1,
        "--disaggregation-mode": resolved.disaggregation_mode != "null",
        "--enable-pdmux": getattr(resolved, "enable_pdmux", False),
        "--tokenizer-worker-num": resolved.tokenizer_worker_num > 1,
        "--dllm-algorithm": resolved.dllm_algorithm,
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
    return " and ".join(flag for flag, given in asked.items() if given)


def check_flags(server_args: Any) -> None:
    defaults = {field.name: field.default for field in msgspec.structs.fields(server_args)}

    def given(name: str) -> bool:
        return getattr(server_args, name) not in (defaults[name], *_HARMLESS.get(name, ()), False)

    refuse(
        {
            feature: " and ".join(map(spelt, filter(given, names)))
            for feature, names in FLAGS.items()
        }
    )


def check_model(server_args: Any, model: Any) -> None:
    config, ours = model.hf_text_config, is_ours(model.hf_config)
    kv_dtypes = ["auto", *(_BF16 if model.dtype == torch.bfloat16 else ())]
    kv_dtypes += ["fp8_e4m3"] if ours else []
    refuse(
        {
            Feature.SPECULATION: not ours
            and server_args.speculative_algorithm
            and "--speculative-algorithm",
            Feature.POOLING: not (model.is_generation or ours)
            and ("--is-embedding" if server_args.is_embedding else True),
            Feature.MULTIMODAL: not takes_images(model.hf_config)
            and (
                bool(model.is_multimodal)
                or (server_args.enable_multimodal and "--enable-multimodal")
            ),
            Feature.ENCODER: bool(model.is_encoder_decoder),
            Feature.KV_DTYPE: server_args.kv_cache_dtype not in kv_dtypes and "--kv-cache-dtype",
            Feature.LATENT_ATTENTION: not ours
            and (model.attention_arch.name == "MLA" or bool(getattr(config, "kv_lora_rank", 0))),
            Feature.RECURRENT_STATE: not ours
            and seams.RECURRENT_CONFIG.resolve()(model) is not None,
            Feature.ALIBI: bool(getattr(config, "alibi", False)),
            Feature.SOFT_CAPPING: not ours
            and any(
                getattr(config, f"{what}_logit_softcapping", None) for what in ("attn", "final")
            ),
            Feature.ATTENTION_VARIANT: model.attention_chunk_size is not None,
        }
    )
    check_for_config(server_args, model.hf_config)


def check_for_config(server_args: Any, hf_config: Any) -> None:
    uses.check(server_args, hf_config)
    parallelism.check(server_args, hf_config)
    if is_our_hybrid(hf_config):
        hybrids.check(server_args)


def check_host_model(model: torch.nn.Module, layers: Sequence[Any]) -> None:
    """Refuse what a model of SGLang's own would ask of our attention, and not get."""
    refuse(
        {
            Feature.SINKS: any("sink" in name for name, _ in model.named_parameters()),
            Feature.SOFT_CAPPING: any(layer.logit_cap for layer in layers),
            Feature.ALIBI: any(layer.pos_encoding_mode == "ALIBI" for layer in layers),
            Feature.ENCODER: any(
                layer.is_cross_attention or layer.attn_type.name != "DECODER" for layer in layers
            ),
            Feature.ATTENTION_VARIANT: not layers
            or any(
                layer.v_head_dim != layer.qk_head_dim
                or layer.pos_encoding_mode not in ("NONE", "ALIBI")
                or layer.xai_temperature_len > 0
                for layer in layers
            ),
        }
    )
