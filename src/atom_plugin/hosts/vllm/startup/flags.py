"""What becomes of each of vLLM's engine flags. refusals.py has those that we refuse."""

import dataclasses
import functools
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from atom_plugin.errors import AtomError
from atom_plugin.hosts import flags
from atom_plugin.hosts.flags import FlagTable, NoEffect
from atom_plugin.hosts.online_quantisation import Extras, read_extras
from atom_plugin.weights.online_config import ONLINE_CONFIG

TABLE = FlagTable(
    hosts_own="""
        _* model model_weights served_model_name tokenizer tokenizer_mode tokenizer_revision
        skip_tokenizer_init hf_config_path hf_token hf_overrides revision code_revision
        config_format trust_remote_code download_dir dtype seed max_model_len generation_config
        override_generation_config disable_sliding_window masked_token_ids runner convert
        pooler_config model_impl model_class_overrides quantization quantization_config
        load_format additional_config enforce_eager cudagraph_* max_cudagraph_capture_size
        performance_mode worker_cls worker_extension_cls scheduler_cls fail_on_environ_validation

        max_logprobs logprobs_mode return_sampling_mask use_fp64_gumbel enable_trace_replay
        enable_batch_sharded_sampling logits_processors structured_outputs_config reasoning_*
        enable_prompt_embeds enable_return_routed_experts aux_output_config io_processor_plugin
        renderer_num_workers tokens_only stream_interval watermark_config diffusion_config

        max_num_* long_prefill_* enable_chunked_prefill async_scheduling* scheduling_policy
        scheduler_reserve_full_isl prefill_schedule_interval cache_aware_admission_* watermark
        max_async_kv_loads_per_step shutdown_timeout watchdog_config *fault_tolerance*

        block_size gpu_memory_utilization num_gpu_blocks_override enable_prefix_caching prefix_*
        kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_memory_bytes enable_extensible_kv_cache
        disable_hybrid_kv_cache_manager kv_sharing_fast_prefill swa_bounded_replay
        kv_transfer_config kv_events_config kv_offloading_* ec_* *mamba_* *replayssm* engram_config

        tensor_parallel_size pipeline_parallel_size pp_* data_parallel_* dp_sync_interval
        *context_parallel_size dcp_* cp_* enable_expert_parallel *eplb* *elastic_ep* *dbo*
        ubatch_size all2all_* *prefill_hold*
        distributed_executor_backend *distributed_timeout_seconds master_* nnodes node_rank ray_*
        numa_bind* device_ids disable_custom_all_reduce disable_nccl_for_dp_synchronization
        enable_shm_tensor_arena

        speculative_config spec_* *lora* *offload* *sleep_* enable_cumem_allocator
        enable_nccl_comm_suspend checkpoint_prepare_on_startup weight_transfer_config
        model_share_config
        mm_* *_mm_* language_model_only media_io_kwargs allowed_*media* video_* encoder_cache_size

        *log_* *logging* *metrics* custom_histogram_buckets otlp_* collect_detailed_traces
        enable_layerwise_nvtx_tracing jit_monitor_* profiler_config
    """,
    no_effect={
        NoEffect.ATTENTION: "attention_backend attention_config disable_cascade_attn",
        NoEffect.COMPILER: "compilation_config optimization_level",
    },
    no_effect_on_our_models={
        NoEffect.KERNELS: """
            moe_backend linear_backend sparse_indexer_topk_backend kernel_config ir_op_priority
            enable_flashinfer_autotune monokernel enable_hc_sp gdn_*_backend kda_*_backend
            allow_deprecated_quantization
        """,
        NoEffect.LOADER: """
            safetensors_* shuffle_safetensors_files model_loader_extra_config ignore_patterns
            use_tqdm_on_load pt_load_map_location max_parallel_loading_workers
            enable_ep_weight_filter release_weight_page_cache
        """,
        NoEffect.EXPERTS: "expert_placement_strategy",
        NoEffect.ADAPTERS: """
            fully_sharded_loras lora_split_k_reduction lora_dtype specialize_active_lora
            max_expert_lora_rank enable_mixed_moe_lora_format enable_moe_shared_loras
            max_lora_cls_labels
        """,
        NoEffect.STATE: "mamba_*dtype mamba_*backend mamba_ssu_algorithm *mamba_cache_*round*",
    },
)
# vLLM still takes a graph's sizes, and options that we refuse, from these.
_KEPT = ("attention_config", "compilation_config", "optimization_level")


def review(args: Any, ours: bool) -> None:
    """Puts each flag of these EngineArgs that has no effect back to its default."""
    fields = {each.name: each for each in dataclasses.fields(args)}
    for name in TABLE.review((name for name in fields if _given(args, fields[name])), ours):
        if name not in _KEPT:
            setattr(args, name, _default(fields[name]))
    args.attention_config.backend, args.attention_config.backend_per_kind = None, {}
    if args.load_format in flags.SAFETENSORS_LOADERS and _is_local_or_hub(args.model_weights):
        flags.log_no_effect(f"--load-format {args.load_format}", NoEffect.LOADER)
        args.load_format = "auto"
    if _extras(args, "additional_config").has_others:
        flags.log_no_effect("--additional-config", NoEffect.EXTRAS)


def online_config(args: Any) -> Any:
    """As these EngineArgs give it."""
    if _extras(args, "model_loader_extra_config").online_config is not None:
        raise AtomError(
            f"vLLM takes no {ONLINE_CONFIG} in --model-loader-extra-config",
            "move it to --additional-config",
        )
    return _extras(args, "additional_config").online_config


def _extras(args: Any, name: str) -> Extras:
    return read_extras(getattr(args, name), flags.spelt(name))


def _is_local_or_hub(weights: str | None) -> bool:
    return "://" not in (weights or "")


def _given(args: Any, field: dataclasses.Field) -> bool:
    """Some defaults differ between the command line and the offline class."""
    if TABLE.knows(field.name) and not TABLE.why_no_effect(field.name, ours=True):
        return False
    value = getattr(args, field.name)
    return value != _default(field) and value != _parser().get_default(field.name)


def _default(field: dataclasses.Field) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


@functools.cache
def _parser() -> Any:
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
