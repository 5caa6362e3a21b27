"""What the shell leans on in SGLang, past its extension points.

The scheduler's seams are beside the scheduler.
"""

from collections.abc import Callable
from typing import Any

from atom_plugin import activation
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import HOST

BEFORE_1_0 = HOST.version.startswith("0.")
_TRANSFORMERS = "sglang.srt.utils.hf_transformers" if BEFORE_1_0 else "sglang.srt.hf_transformers"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"

# In the process that parses the flags and takes the requests.
DECLARE = Seam(
    "sglang.srt.arg_groups.overrides:declare_resolution",
    "some defaults must be set before the platform is asked for its own",
    ("server_args", "source"),
)
MODEL_CONFIG = Seam(
    "sglang.srt.arg_groups.model_override_base:model_config_of",
    "a model is refused before its weights are fetched",
    ("server_args",),
)
RESOLVED = Seam(
    "sglang.srt.arg_groups.model_override_base:resolving_view",
    "some flags must be read as SGLang has resolved them so far",
    ("server_args",),
)
STOCK_PARSE_CONFIG = Seam(
    f"{_TRANSFORMERS}.config:get_config",
    "a model that is not ours is handed over before we touch its config",
    ("model", "trust_remote_code", "revision", "model_override_args", "model_config_parser"),
)
PARSE_CONFIG = Seam(
    "sglang.srt.configs.model_config:get_config",
    "an override must reach the keys that are derived from it",
    ("model",),
)
CHOOSE_DTYPE = Seam(
    "sglang.srt.configs.model_config:_get_and_verify_dtype",
    "it would take fp16 for a config that names no dtype",
    ("config", "dtype"),
)
NAME_QUANTISATION = Seam(
    "sglang.srt.configs.model_config:ModelConfig.get_quantization_config_log_str",
    "for one log line, it would ask the hub for a file that we never read",
)
READ_CONFIG = Seam(
    "sglang.srt.configs.model_config:ModelConfig._derive_model_shapes",
    "we claim a checkpoint's quantisation and its indexer there, before SGLang plans for its own",
)
CHECK_QUANTISATION = Seam(
    "sglang.srt.configs.model_config:ModelConfig._verify_quantization",
    "it would look for a format that we have claimed",
)
RECURRENT_CONFIG = Seam(
    "sglang.srt.configs.hybrid_arch:mambaish_config",
    "other models with recurrent state are refused",
    ("model_config",),
)
LAUNCH = Seam(
    "sglang.srt.entrypoints.engine:Engine._launch_subprocesses",
    "the front end must learn of a context that the KV cache has lowered",
)
VALIDATE_REQUEST = Seam(
    f"{_TOKENIZER}._validate_one_request",
    "some bad requests would otherwise end the scheduler",
    ("obj", "input_ids"),
)
SEND_REQUEST = Seam(
    f"{_TOKENIZER}._send_one_request",
    "each of a seeded request's n samples needs its own seed",
    ("tokenized_obj",),
)


def server_field(name: str) -> Seam:
    return Seam(f"sglang.srt.server_args:ServerArgs.{name}", "we set or refuse that flag")


def control_call(name: str) -> Seam:
    return Seam(f"{_TOKENIZER}.{name}", "that call must be refused")


# In the scheduler's process.
READY = Seam(
    "sglang.srt.managers.scheduler:Scheduler.get_init_info",
    "that is the last moment to verify what is in use",
)
MODELS = Seam(
    "sglang.srt.models.registry:ModelRegistry.models", "our models are registered in that table"
)
PAD_CONFIG = Seam(
    "sglang.srt.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp",
    "it pads a model's sizes for SGLang's own CPU kernels",
    ("model_config",),
)
RANKS = Seam("sglang.srt.distributed.parallel_state:get_tp_group", "our models sum over its ranks")
REPLICA_RANKS = Seam(
    "sglang.srt.distributed.parallel_state:get_attn_tp_group", "its ranks divide our models' heads"
)
STAGE_LAYERS = Seam(
    "sglang.srt.distributed.utils:get_pp_indices",
    "a stage's layers are chosen there",
    ("num_hidden_layers", "pp_rank", "pp_size"),
)
STAGE_SELECTION = Seam(
    "sglang.srt.model_executor.model_runner:ModelRunner.get_pp_proxy_topk_size",
    "a stage's graphs need room for the keys that the stage before has selected",
)
PAD_STEP = Seam(
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch.prepare_mlp_sync_batch",
    "our replicas share experts without padding their steps",
    ("model_runner",),
)
BIND_THREADS = Seam(
    "sglang.srt.distributed.bootstrap:_bind_threads_if_cpu",
    "it would give each rank exactly one NUMA node",
)
START_THREADS = Seam(
    "sglang.srt.distributed.bootstrap:_init_cpu_threads_env",
    "on AMX and Arm machines it calls kernels that the official wheel lacks",
)
WINDOW_SLOTS = Seam(
    "sglang.srt.mem_cache.swa_memory_pool:SWAKVPool.translate_loc_from_full_to_swa",
    "sliding-window layers have slots of their own",
    ("kv_indices",),
)
PINNED_INDICES = Seam(
    "sglang.srt.disaggregation.mooncake.conn:MooncakeKVSender.supports_host_tensor_indices",
    "with it, a prefill server would pin memory through CUDA",
)
KV_BUDGET = Seam(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    "the KV cache would take nearly all of the machine's memory",
)
STATE_BUDGET = Seam(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._handle_max_mamba_cache",
    "it takes a hybrid's recurrent state out of our budget",
    ("total_rest_memory",),
)
KV_BUFFERS = Seam(
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._create_buffers",
    "the KV cache is mapped, not written, at start-up",
)
LATENT_BUFFERS = Seam(
    "sglang.srt.mem_cache.memory_pool:MLATokenToKVPool._create_buffers", KV_BUFFERS.reason
)
TOKEN_BYTES = Seam(
    "sglang.srt.model_executor.pool_configurator:DefaultPoolConfigurator._compute_cell_size",
    "our indexers' caches must be budgeted for",
    ("kvc",),
)
HEAD = Seam(
    "sglang.srt.layers.logits_processor:LogitsProcessor._get_logits",
    "our model computes its own logits",
    ("hidden_states", "lm_head", "logits_metadata"),
)
LOGITS_BUFFERS = tuple(
    Seam(f"sglang.srt.{owner}.next_token_logits_buffer", "every graph writes its logits there")
    for owner in (
        "model_executor.forward_batch_info:ForwardBatch",
        "layers.logits_processor:LogitsMetadata",
    )
)
LOGPROBS = Seam(
    "sglang.srt.layers.logprob_processor:OutputLogprobProcessor.compute_logprobs",
    "it picks the asked-for entries out of our log-softmax",
    ("logprobs", "top_logprobs_nums", "token_ids_logprobs", "batch_next_token_ids"),
)
SAMPLE = Seam(
    "sglang.srt.layers.sampler:Sampler.forward",
    "our sampler overrides it",
    (
        "logits_output",
        "sampling_info",
        "return_logprob",
        "top_logprobs_nums",
        "token_ids_logprobs",
        "positions",
    ),
)
BATCH_SAMPLING = Seam(
    "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo.from_schedule_batch",
    "SGLang 0.5 drops a request's seed outside its deterministic mode",
    ("batch",),
)
BATCH_SEEDS = Seam(
    "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo.sampling_seeds",
    "our sampler reads each request's seed there",
)
COUNT_TOKENS = Seam(
    "sglang.srt.sampling.penalties:PenaltyRows.commit",
    "SGLang 1.0 would index its penalty table with the marker of a failed row",
    ("token_ids",),
)

_DEFAULTS = """attention_backend sampling_backend max_running_requests chunked_prefill_size
    sleep_on_idle page_size disable_overlap_schedule disaggregation_decode_retraction_backup
    uses_mamba_radix_cache mamba_radix_cache_strategy"""
SHELL: tuple[Seam, ...] = (
    DECLARE,
    MODEL_CONFIG,
    RECURRENT_CONFIG,
    LAUNCH,
    VALIDATE_REQUEST,
    READY,
    MODELS,
    PAD_CONFIG,
    RANKS,
    REPLICA_RANKS,
    STAGE_LAYERS,
    STAGE_SELECTION,
    PAD_STEP,
    BIND_THREADS,
    START_THREADS,
    READ_CONFIG,
    CHECK_QUANTISATION,
    LATENT_BUFFERS,
    TOKEN_BYTES,
    RESOLVED,
    PARSE_CONFIG,
    STOCK_PARSE_CONFIG,
    CHOOSE_DTYPE,
    NAME_QUANTISATION,
    KV_BUDGET,
    STATE_BUDGET,
    KV_BUFFERS,
    WINDOW_SLOTS,
    HEAD,
    *LOGITS_BUFFERS,
    LOGPROBS,
    SAMPLE,
    *fields(
        "sglang.srt.layers.logits_processor:LogitsProcessor",
        "do_tensor_parallel_all_gather_dp_attn",
        "each of our replicas has a head of its own",
    ),
    *(
        Seam(f"sglang.srt.mem_cache.memory_pool:MLATokenToKVPool.{name}", "it must copy all our KV")
        for name in ("get_contiguous_buf_infos", "get_cpu_copy", "load_cpu_copy")
    ),
    *map(server_field, _DEFAULTS.split()),
    *fields(
        "sglang.srt.configs.model_config:ModelConfig",
        "quantization context_len",
        "we set it to suit our model",
    ),
)
if BEFORE_1_0:
    SHELL += SEND_REQUEST, BATCH_SAMPLING
    SHELL += fields(_TOKENIZER, "context_len", LAUNCH.reason)
    SHELL += fields(
        "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo",
        "sampling_seed",
        BATCH_SAMPLING.reason,
    )
    SHELL += fields(
        "sglang.srt.sampling.sampling_params:SamplingParams", "sampling_seed", SEND_REQUEST.reason
    )
else:
    SHELL += BATCH_SEEDS, COUNT_TOKENS


def wrap_unless_handed_over(seam: Seam, hook: Callable[..., Any]) -> None:
    """For the front end, which learns only from its flags that the model is not ours to serve.

    SGLang's own hook registry only logs a hook that it cannot apply.
    """

    def either(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if activation.mode() == "full":
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    seam.wrap(either)


def resolution_hook(step: str, hook: Callable[[Any, Callable[[Any], None]], None]) -> None:
    """Call `hook(server_args, stock_step)` for that step, unless the model is handed over."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    @register_resolution_hook(step)
    def either(server_args: Any, stock_step: Callable[[Any], None]) -> None:
        if activation.mode() == "full":
            hook(server_args, stock_step)
        else:
            stock_step(server_args)
