"""What the shell leans on in SGLang, past its extension points.

The scheduler's seams are beside the scheduler.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST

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
    "models with recurrent state are refused",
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
LOAD_STOCK_MODELS = Seam(
    "sglang.srt.models.registry:_ModelRegistry._load_default_models",
    "a format that is not ours needs the model that we replace",
)
STOCK_MODELS = Seam("sglang.srt.models.registry:import_model_classes", LOAD_STOCK_MODELS.reason)
PAD_CONFIG = Seam(
    "sglang.srt.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp",
    "it pads a model's sizes for SGLang's own CPU kernels",
    ("model_config",),
)
RANKS = Seam("sglang.srt.distributed.parallel_state:get_tp_group", "our models sum over its ranks")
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
KV_BUDGET = Seam(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    "the KV cache would take nearly all of the machine's memory",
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
    ("hidden_states", "lm_head"),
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

BEFORE_1_0 = HOST.version.startswith("0.")
SHELL = (
    *(DECLARE, MODEL_CONFIG, RECURRENT_CONFIG, LAUNCH, VALIDATE_REQUEST),
    *(READY, MODELS, PAD_CONFIG, RANKS, BIND_THREADS, START_THREADS),
    *(READ_CONFIG, CHECK_QUANTISATION, LATENT_BUFFERS, TOKEN_BYTES),
    *(LOAD_STOCK_MODELS, STOCK_MODELS),
    *(KV_BUDGET, KV_BUFFERS, WINDOW_SLOTS, HEAD, LOGPROBS, SAMPLE),
    *((SEND_REQUEST, BATCH_SAMPLING) if BEFORE_1_0 else (BATCH_SEEDS, COUNT_TOKENS)),
)


def wrap(seam: Seam, hook: Callable[..., Any]) -> None:
    """Call `hook(original, ...)` in the seam's place.

    SGLang's own hook registry only logs a hook that it cannot apply.
    """
    found = seam.resolve()
    on_class = inspect.ismethod(found)
    original = found.__func__ if on_class else found

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    seam.replace(classmethod(wrapped) if on_class else wrapped)
