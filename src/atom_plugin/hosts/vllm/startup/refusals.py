"""How each feature that we refuse is asked for under vLLM."""

from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.flags import spelt
from atom_plugin.hosts.hand_over import is_our_hybrid, is_ours
from atom_plugin.hosts.loading import FP8_CACHES
from atom_plugin.hosts.vllm import SCHEDULER
from atom_plugin.hosts.vllm.startup import connectors, parallelism, uses
from atom_plugin.models.config_file import takes_images


def check_config(config: Any) -> None:
    refuse({**_of_engine(config), **(_of_model(config) if config.model_config else {})})
    if config.model_config:
        uses.check(config)
        parallelism.check(config)
        connectors.check(config)


def unschedulable(args: Any, model: Any) -> str:
    """What our scheduler would refuse of these EngineArgs and this ModelConfig."""
    return _flags(
        enable_fault_tolerance=args.enable_fault_tolerance,
        scheduler_cls=args.scheduler_cls not in (None, SCHEDULER),
    ) or ("diffusion" if model.is_diffusion else "")


def _flags(**asked: object) -> str:
    return ", ".join(spelt(name) for name, on in asked.items() if on)


def _of_engine(config: Any) -> Mapping[Feature, object]:
    parallel, offload = config.parallel_config, config.offload_config
    return {
        Feature.BATCH_OVERLAP: _flags(
            enable_dbo=parallel.enable_dbo,
            ubatch_size=parallel.data_parallel_size > 1 and parallel.ubatch_size > 1,
        ),
        Feature.EXPERT_BALANCING: _flags(enable_eplb=parallel.enable_eplb),
        Feature.ALL_TO_ALL: _flags(
            all2all_backend=parallel.enable_expert_parallel
            and parallel.all2all_backend not in ("naive", "allgather_reducescatter")
        ),
        Feature.CONTEXT_PARALLEL: _flags(
            decode_context_parallel_size=parallel.decode_context_parallel_size > 1,
            prefill_context_parallel_size=parallel.prefill_context_parallel_size > 1,
        ),
        Feature.EXECUTOR: _flags(
            distributed_executor_backend=parallel.distributed_executor_backend
            not in (None, "uni", "mp"),
            data_parallel_backend=parallel.data_parallel_size > 1
            and parallel.data_parallel_backend != "mp",
        ),
        Feature.KV_TRANSFER: _flags(ec_transfer_config=config.ec_transfer_config),
        Feature.LAYER_OUTPUTS: _flags(
            enable_return_routed_experts=config.aux_output_config.enable_return_routed_experts
        ),
        Feature.WATERMARKING: _flags(watermark_config=config.watermark_config),
        Feature.DIFFUSION: _flags(diffusion_config=config.diffusion_config),
        Feature.WEIGHT_UPDATES: _flags(weight_transfer_config=config.weight_transfer_config),
        Feature.WEIGHT_OFFLOAD: _flags(
            cpu_offload_gb=offload.uva.cpu_offload_gb,
            offload_group_size=offload.prefetch.offload_group_size,
        ),
        Feature.LOAD_FORMAT: _flags(
            load_format=config.load_config.load_format not in ("auto", "hf", "safetensors"),
            model_share_config=getattr(config, "model_share_config", None),  # since vLLM 0.36
        ),
    }


def _of_model(config: Any) -> Mapping[Feature, object]:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    ours = is_ours(model.hf_config)
    cache_dtypes = "auto", str(model.dtype)[6:], *(FP8_CACHES if ours else ())
    return {
        Feature.KV_DTYPE: _flags(
            kv_cache_dtype=cache_dtype not in cache_dtypes,
            kv_cache_dtype_skip_layers=cache_dtype in FP8_CACHES
            and config.cache_config.kv_cache_dtype_skip_layers,
        ),
        Feature.SPECULATION: _flags(speculative_config=not ours and config.speculative_config),
        Feature.SCALE_OUT: _flags(
            enable_expert_parallel=not ours and config.parallel_config.enable_expert_parallel
        ),
        Feature.QUANTISATION: _flags(quantization_config=ours and model.quantization_config),
        Feature.MULTIMODAL: model.is_multimodal_model and not ours,
        Feature.TOWER_OPTIONS: takes_images(model.hf_config)
        and _flags(
            mm_encoder_only=model.multimodal_config.mm_encoder_only,
            video_pruning_rate=model.multimodal_config.video_pruning_rate,
        ),
        Feature.ENCODER: model.is_encoder_decoder,
        Feature.RECURRENT_STATE: (model.has_inner_state or model.is_hybrid) and not ours,
        Feature.STATE_LAYOUT: is_our_hybrid(model.hf_config)
        and _flags(use_replayssm=config.cache_config.use_replayssm),
        Feature.LATENT_ATTENTION: model.use_mla and not ours,
        Feature.ATTENTION_VARIANT: bool(model.attention_chunk_size or model.rswa_window),
        Feature.MODEL_IMPLEMENTATION: _flags(
            model_impl=model.model_impl not in ("auto", "vllm"),
            model_class_overrides=model.model_class_overrides,
        ),
        Feature.PROMPT_EMBEDDINGS: _flags(enable_prompt_embeds=model.enable_prompt_embeds),
        Feature.LOGITS_PROCESSORS: _flags(logits_processors=model.logits_processors),
        Feature.SLEEP: _flags(enable_sleep_mode=model.enable_sleep_mode),
    }


def check_attention(wanted: Any) -> None:
    """What a fallback model asks of the back end. attention.py checks each layer's options."""
    refuse(
        {
            Feature.LATENT_ATTENTION: wanted.use_mla or wanted.use_sparse,
            Feature.SINKS: wanted.has_sink,
            Feature.ENCODER: wanted.attn_type != "decoder" or wanted.use_non_causal,
            Feature.ATTENTION_VARIANT: wanted.use_mm_prefix or wanted.use_rswa,
        }
    )


def name_ours(config: Any, field: str, ours: str) -> None:
    named = getattr(config, field)
    if isinstance(named, type):
        named = f"{named.__module__}.{named.__qualname__}"
    if named not in (None, "auto", ours):
        raise AtomError(
            f"the plugin brings its own class: drop --{field.replace('_', '-')} {named}"
        )
    setattr(config, field, ours)
