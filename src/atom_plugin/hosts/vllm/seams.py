"""What the shell leans on in vLLM, past its extension points. scheduling.py has the scheduler's."""

from atom_plugin.hosts.seams import Seam

ARGUMENTS = Seam(
    "vllm.engine.arg_utils:EngineArgs.add_cli_args", "--plugin is added there", ("parser",)
)

EARLY_CONFIG = Seam(
    "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
    "we refuse a feature there, before vLLM blames the model for it",
)

MODEL_ARGUMENTS = Seam(
    "vllm.engine.arg_utils:EngineArgs.create_model_config",
    "we review the flags there, once the model is known",
)

READ_CONFIG = Seam(
    "vllm.config.model:ModelConfig.get_model_arch_config",
    "we claim a checkpoint there, before vLLM checks it against its own model and kernels",
)

EXECUTOR = Seam(
    "vllm.v1.executor.abstract:Executor.__init__",
    "an engine must watch its server from before it loads the model",
    ("vllm_config",),
)

_PLATFORM = "vllm.platforms.cpu:CpuPlatform"
FRONT_END = (
    ARGUMENTS,
    EARLY_CONFIG,
    MODEL_ARGUMENTS,
    READ_CONFIG,
    Seam("vllm:ModelRegistry.models", "a model that is handed over needs those that we replace"),
    Seam("vllm.distributed:get_tp_group", "our models sum over its ranks"),
    Seam(f"{_PLATFORM}.apply_config_platform_defaults", "compilation is turned off there"),
    Seam(f"{_PLATFORM}.check_and_update_config", "our worker and scheduler are named there"),
    Seam(f"{_PLATFORM}.uses_standalone_cpu_model_runner", "the other runner needs Triton"),
    Seam(f"{_PLATFORM}.update_block_size_for_backend", "the block size is chosen there"),
    Seam(f"{_PLATFORM}.validate_request", "a request that would kill the engine is refused there"),
    Seam("vllm.forward_context:get_forward_context", "our model finds its step through it"),
)

_CPU = "vllm.v1.worker.cpu"
_WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
SAMPLER = Seam(f"{_CPU}.standalone_model_runner:CPUSampler", "our sampler takes its place")
LOGPROBS = Seam(
    f"{_CPU}.logprob:compute_token_logprobs",
    "it needs a compiler, and its sums depend on the batch",
    ("logits", "token_ids"),
)
RANKS = Seam(f"{_CPU}.logprob:_compute_token_ranks", "it needs a compiler", ("logits", "token_ids"))
WORKER = (
    Seam(f"{_WORKER}._should_warm_up_model", "our model cannot run before it has a KV cache"),
    Seam(f"{_WORKER}.determine_available_memory", "the KV cache is sized there"),
    Seam(f"{_WORKER}.initialize_from_config", "the KV cache is allocated there"),
    Seam(f"{_WORKER}.update_max_model_len", "we warn when the context is shortened"),
    Seam(f"{_WORKER}.compile_or_warm_up_model", "we verify what is in use there"),
    SAMPLER,
    LOGPROBS,
    RANKS,
    Seam(
        f"{_CPU}.sampler:CPUSampler.sample",
        "our kernels sample there",
        ("logits", "expanded_idx_mapping", "idx_mapping", "idx_mapping_np", "pos"),
    ),
    Seam(f"{_CPU}.sampler:CPUSampler.apply_sampling_params", "it applies penalties and biases"),
    Seam(f"{_CPU}.sampler:CPUSamplingStates.apply_temperature", "our kernels do that instead"),
    Seam(f"{_CPU}.sampler:CPUSamplingStates.apply_min_p", "our kernels do that instead"),
)
