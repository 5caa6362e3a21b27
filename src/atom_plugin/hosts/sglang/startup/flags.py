"""What becomes of each of SGLang's flags. refusals.py has those that we refuse."""

import argparse
import functools
from typing import Any

import msgspec
from sglang.srt.server_args import ServerArgs

from atom_plugin.hosts import flags
from atom_plugin.hosts.flags import FlagTable, NoEffect
from atom_plugin.hosts.online_quantisation import Extras, read_extras
from atom_plugin.hosts.sglang import NAME, seams

_EXTRAS = "model_loader_extra_config"
TABLE = FlagTable(
    hosts_own="""
        _* model_path revision download_dir trust_remote_code context_length dtype model_impl
        model_config_parser json_model_override_args decrypted_* delete_ckpt_after_loading
        is_embedding disable_normalize_embedding quantization quantization_param_path modelopt_*
        quantize_and_serve rl_* load_format startup_weight_load_mode model_checksum weight_cache_*
        weight_version enable_prefill_weight_versions remote_instance_* modelexpress_config
        engine_info_bootstrap_port checkpoint_* training_free_loop inkling2_*

        device base_gpu_id gpu_id_step numa_node random_seed *watchdog_timeout sleep_on_idle use_ray
        custom_sigquit_handler gc_* mlx_* *cuda_graph* enable_cudagraph_gc

        host port fastapi_root_path enable_http* http2_* *grpc* smg_* sidecar* *ssl_* *api_key
        served_model_name skip_server_warmup warmups *tokenizer* *chat_template*
        completion_template file_storage_path enable_response_store enable_cache_report
        return_* enable_return_* aux_hidden_state_capture reasoning_parser strip_thinking_cache
        enable_strict_thinking tool_* sampling_defaults preferred_sampling_params
        sampling_mask_max_tokens allow_auto_truncate stream_* incremental_streaming_output
        enable_streaming_session batch_notify_size grammar_backend constrained_json_*
        disable_outlines_disk_cache enable_custom_logit_processor *watermark* enable_mis
        enable_deterministic_inference enable_token_space_processor dllm_*

        mem_fraction_static max_running_requests* max_queued_requests max_total_tokens
        chunked_prefill_size max_prefill_tokens prefill_max_requests prefill_decode_interval*
        enable_dynamic_chunking enable_mixed_chunk *prefill_delayer* schedule_* *priority*
        retraction_policy disable_overlap_schedule num_continuous_decode_steps *uniboost_*
        scheduler_recv_interval min_free_slots_delay shortest_prefill_aging_factor

        kv_cache_dtype *page_size *swa_* *radix_* prefill_only_disable_kv_cache kv_canary*
        enable_page_major_kv_layout *unified_* enable_hierarchical_cache hicache_* *hisparse*
        enable_linker_mla_dedup *lmcache* *flexkv* hybrid_cache_checkpoints_level *mamba_*
        *linear_attn_* *linear_replayssm* *engram*

        tp_size pp_* dp_size *_dp_size enable_dp_* load_balance_method *cp_* *_cp
        enable_kv_cache_sharding enable_dsa_cache_layer_split *layernorm_sp* *dwdp_size nnodes
        node_rank nccl_port dist_* gated_launch_port enable_p2p_check enable_nccl_nvls
        pre_warm_nccl enable_*symm_mem disable_custom_all_reduce enable_mscclpp
        ep_* max_ep_size *eplb* *elastic_* *deepep_* fuseep_mode moe_a2a_backend expert_*
        mooncake_ib_device enable_waterfill *_batch_overlap tbo_*

        speculative_* spec_trace_dir decoupled_spec_* enable_multi_layer_eagle *lora*
        disaggregation_* num_reserved_decode_tokens enable_pd_role_switch *pdmux* sm_group_num
        optimistic_prefill_attempts *offload* *paged_experts* kt_* enable_memory_saver
        *weights_cpu_backup

        *_multimodal mm_* *_mm_* *media_* *image_processor* asr_* encoder_* language_*
        enable_adaptive_dispatch_to_encoder uocr_*

        log_* *_logging uvicorn_* crash_dump_folder show_time_cost *metric* bucket_* *_buckets
        decode_log_interval load_*publish* kv_events_config *trace* otlp_* stat_loggers
        enable_layerwise_nvtx_marker debug_tensor_dump_* forward_hooks msprobe_dump_config
    """,
    no_effect={
        NoEffect.ATTENTION: """
            attention_backend prefill_attention_backend decode_attention_backend triton_attention_*
            enable_lean_attention prefill_kv_cache_dequant_dtype disable_chunked_prefix_cache
            flashinfer_mla_* enable_flashmla_* dsa_* dsv4_* enable_dsa_fused_indexer
            enable_flashindexer
        """,
        NoEffect.SAMPLING: "sampling_backend",
        NoEffect.COMPILER: "*torch_compile* enable_nvidia_megakernel enable_amd_monokernel",
    },
    no_effect_on_our_models={
        NoEffect.KERNELS: """
            *_gemm_*backend *flashinfer_* enable_fused_* enable_precise_embedding_interpolation
            enable_fp32_lm_head enable_tf32_matmul moe_runner_backend moe_ascend_ops_config
            enable_w4a4_mxfp4_megamoe *_shared_experts_fusion *aiter_allreduce_fusion*
            boundary_reduction enable_quant_communications enable_scattered_sconv
            *fp4_indexer *indexer*_dtype enable_tp_lm_head_all_to_all lm_head_vp_size
            *_attn_tp* shared_experts_tp_size moe_dense_tp_size enable_dp_lm_head
        """,
        NoEffect.EXPERTS: """
            ep_num_redundant_experts ep_dispatch_algorithm init_expert_location
            expert_distribution_*
        """,
        NoEffect.ADAPTERS: """
            lora_backend max_lora_chunk_size lora_eviction_policy lora_strict_loading
            enable_lora_overlap_loading experts_shared_outer_loras lora_use_virtual_experts
        """,
        NoEffect.STATE: "mamba_ssm_dtype mamba_backend linear_attn_*backend *mamba_cache_*round*",
        NoEffect.LOADER: "model_loader_extra_config custom_weight_loader weight_loader_*",
    },
)


def given(server_args: Any) -> list[str]:
    """The flags that do not have their default, which may differ on the command line."""

    def is_given(name: str, default: Any) -> bool:
        value = getattr(server_args, name)
        if value in (default, NAME):
            return False
        return TABLE.knows(name) or value != _parser().get_default(name)

    return [name for name, default in _defaults().items() if is_given(name, default)]


def review(server_args: Any, ours: bool) -> None:
    """Puts each flag that has no effect back to its default."""
    defaults, reviewed, idle = _defaults(), given(server_args), []
    if (extra := extras(server_args)).online_config is not None:
        reviewed.remove(_EXTRAS)
        idle.append(_EXTRAS)  # SGLang's loader would refuse a key that it does not know.
        if extra.has_others:
            flags.log_no_effect(flags.spelt(_EXTRAS), NoEffect.EXTRAS)
    resets = {name: defaults[name] for name in (*idle, *TABLE.review(reviewed, ours))}
    if server_args.load_format in flags.SAFETENSORS_LOADERS:
        flags.log_no_effect(f"--load-format {server_args.load_format}", NoEffect.LOADER)
        resets["load_format"] = "auto"
    seams.DECLARE.resolve()(server_args, NAME, **resets)


def extras(server_args: Any) -> Extras:
    return read_extras(getattr(server_args, _EXTRAS), flags.spelt(_EXTRAS))


def _defaults() -> dict[str, Any]:
    return {
        each.name: (
            each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory()
        )
        for each in msgspec.structs.fields(ServerArgs)
    }


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser
