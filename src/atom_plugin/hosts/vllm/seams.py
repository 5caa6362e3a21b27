"""What the shell leans on in vLLM, past its extension points."""

from atom_plugin.hosts.request_checks import CLAMPED_FIELDS
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.vllm import HOST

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

ENGINE_CONFIG = Seam(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    "before any weights are loaded, a rival scheduler is refused, or the model is handed over",
)

SPECULATIVE_ARGUMENTS = Seam(
    "vllm.engine.arg_utils:EngineArgs.create_speculative_config",
    "we review its options there, before vLLM reads the draft",
    ("target_model_config",),
)

DRAFT_VOCABULARY = Seam(
    "vllm.config.speculative:SpeculativeConfig.verify_equal_vocab_size_if_draft_model",
    "we check more than its size, and refuse in one line",
)

CPU_VETO = Seam(
    "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
    "our runner has speculation",
)

STAGE_LAYERS = Seam(
    "vllm.distributed.utils:get_pp_indices",
    "a stage's layers are chosen there",
    ("num_hidden_layers", "pp_rank", "pp_size"),
)

_DEFAULT = "we set it to suit our model"
_PLATFORM = "vllm.platforms.cpu:CpuPlatform"
FRONT_END = (
    ARGUMENTS,
    ENGINE_CONFIG,
    EARLY_CONFIG,
    MODEL_ARGUMENTS,
    READ_CONFIG,
    SPECULATIVE_ARGUMENTS,
    DRAFT_VOCABULARY,
    CPU_VETO,
    Seam("vllm:ModelRegistry.models", "a model that is handed over needs those that we replace"),
    Seam("vllm.distributed:get_tp_group", "our models sum over its ranks"),
    Seam("vllm.distributed:get_ep_group", "replicas that share experts sum over its ranks"),
    Seam("vllm.distributed:get_pp_group", "a stage learns its place from it"),
    STAGE_LAYERS,
    *fields(
        "vllm.config.model_arch:ModelArchitectureConfig",
        "num_experts",
        "whole replicas need not keep in step",
    ),
    Seam(f"{_PLATFORM}.discover_numa_topology", "NIXL would confine our threads to one core"),
    Seam(f"{_PLATFORM}.apply_config_platform_defaults", "compilation is turned off there"),
    Seam(f"{_PLATFORM}.check_and_update_config", "our worker and scheduler are named there"),
    Seam(f"{_PLATFORM}.uses_standalone_cpu_model_runner", "the other runner needs Triton"),
    Seam(f"{_PLATFORM}.update_block_size_for_backend", "the block size is chosen there"),
    Seam(f"{_PLATFORM}._align_hybrid_block_size", "a hybrid's block must hold a recurrent state"),
    Seam("vllm.forward_context:get_forward_context", "our model finds its step through it"),
    *fields(
        "vllm.config:ModelConfig",
        "hf_config hf_text_config quantization original_max_model_len",
        _DEFAULT,
    ),
    *fields(
        "vllm.config:CacheConfig",
        "block_size kv_cache_memory_bytes enable_prefix_caching",
        _DEFAULT,
    ),
    *fields(
        "vllm.config:CompilationConfig",
        "mode cudagraph_mode cudagraph_capture_sizes custom_ops",
        _DEFAULT,
    ),
    *fields("vllm.config:AttentionConfig", "backend backend_per_kind", _DEFAULT),
    *fields("vllm.config:ParallelConfig", "worker_cls assigned_physical_gpu_ids", _DEFAULT),
    *fields("vllm.config:VllmConfig", "additional_config", "it tells a replica of the others"),
    *fields("vllm.config:SchedulerConfig", "scheduler_cls async_scheduling", _DEFAULT),
    *fields("vllm.config:ProfilerConfig", "torch_profiler_dump_cuda_time_total", _DEFAULT),
)

CACHE_LAYER = fields(
    "vllm.model_executor.layers.attention:Attention",
    "kv_cache_torch_dtype",
    "each of our caches has its own",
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
    *fields(f"{_CPU}.sampler:CPUSampler", "sampling_states", "our kernels apply them instead"),
    *CACHE_LAYER,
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

_RUNNER = f"{_CPU}.standalone_model_runner:StandaloneCPUModelRunner"
CPU_RUNNER = Seam(_RUNNER, "a subclass takes its place, for speculation or for steady decode")
STEADY_RUNNER = (
    Seam(f"{_RUNNER}.execute_model", "a steady step is run there", ("scheduler_output",)),
    Seam(f"{_RUNNER}.sample_tokens", "its tokens are handed over there", ("grammar_output",)),
    Seam(
        f"{_RUNNER}.update_requests", "it takes a steady step's new blocks", ("scheduler_output",)
    ),
    Seam(
        f"{_CPU}.sampler:CPUSampler.get_logprobs_dims",
        "a step with logprobs is not steady",
        ("idx_mapping_np",),
    ),
    *fields(
        f"{_CPU}.states:CPURequestState",
        "num_computed_tokens_np total_len last_sampled_tokens all_token_ids",
        "a steady step advances it",
    ),
)
SPECULATING_RUNNER = (
    Seam(f"{_RUNNER}._remove_request", "a request's drafts go with it", ("req_id",)),
    Seam(f"{_RUNNER}.add_requests", "a request's record of acceptance starts there"),
    Seam(f"{_RUNNER}.update_requests", "the scheduler's count runs ahead of ours"),
    Seam(
        f"{_RUNNER}.gather_batch_req_state",
        "room that no draft fills is not run",
        ("scheduler_output", "dummy_run"),
    ),
    Seam(
        f"{_RUNNER}.prepare_inputs",
        "the drafts are put in there",
        ("scheduler_output", "batch_req_state"),
    ),
    Seam(
        f"{_RUNNER}.sample",
        "the drafts are verified there",
        ("hidden_states", "input_batch", "grammar_output"),
    ),
    *fields(
        f"{_CPU}.input_batch:InputBatch",
        "logits_indices expanded_idx_mapping expanded_local_pos cu_num_logits_np",
        "every draft gets logits",
    ),
    *fields(
        f"{_CPU}.sampler:SamplerOutput",
        "sampled_token_ids num_sampled num_rejected num_nans",
        "it is cut to the accepted drafts",
    ),
    *fields(
        f"{_CPU}.structured_outputs:CPUStructuredOutputsWorker",
        "mask_stride",
        "every draft has a grammar mask",
    ),
)

# For the scheduler and the watch over it, in every mode.
SCHEDULER_CHOICE = Seam(
    "vllm.config.scheduler:SchedulerConfig.get_scheduler_cls",
    "scheduler-only mode has no platform of ours to name the scheduler",
)
WATCHDOG = Seam(
    "vllm.entrypoints.launchers.launcher:watchdog_loop",
    "the watch over the engine starts where the HTTP server meets the engine's client",
    ("server", "engine"),
)
SERVE_MODULE = "vllm.entrypoints.cli.serve"
HEADLESS = Seam(
    f"{SERVE_MODULE}:run_headless", "it exits with 0 when an engine has died", ("args",)
)
START_WORKER = Seam(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    "with drafts, NaN logits must be counted by request",
)
ASYNC_STEP = Seam(
    "vllm.v1.engine.core:EngineCore.step_with_batch_queue",
    "on a CPU, a step that ends a request must land before the next is run",
)
_STOCK = "vllm.v1.core.sched.async_scheduler:AsyncScheduler"
_REQUEST = "vllm.v1.request:Request"
_CLIENT = "vllm.v1.engine.core_client"
BEFORE_0_35 = HOST.version.startswith("0.34.")
_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheManager"
SCHEDULING = (
    EXECUTOR,
    SCHEDULER_CHOICE,
    ENGINE_CONFIG,
    WATCHDOG,
    START_WORKER,
    ASYNC_STEP,
    *fields("vllm.v1.engine.core:EngineCore", "batch_queue", "we read the newest step there"),
    Seam(f"{_STOCK}._update_after_schedule", "the ledger reserves there", ("scheduler_output",)),
    Seam(
        f"{_STOCK}.update_from_output",
        "the ledger rules on output there",
        ("scheduler_output", "model_runner_output"),
    ),
    Seam(f"{_STOCK}._preempt_request", "placeholders are zeroed there", ("request",)),
    Seam(f"{_STOCK}._handle_stopped_request", "a streamed turn ends there", ("request",)),
    Seam(f"{_STOCK}._free_request", "the ledger forgets a request there", ("request",)),
    Seam(f"{_STOCK}._is_blocked_waiting_status", "waiting on others is no stall", ("status",)),
    Seam(f"{_STOCK}.pause_state", "a pause is no stall"),
    Seam(f"{_BLOCKS}.evict_blocks", "unwritten KV must leave the prefix cache", ("block_ids",)),
    Seam(
        "vllm.v1.core.block_pool:BlockPool.get_cached_block",
        "KV that gave NaN must leave the prefix cache, even once it is freed",
        ("block_hash", "kv_cache_group_ids"),
    ),
    Seam(f"{_BLOCKS}.allocate_slots", "most steps can skip it", ("request", "num_new_tokens")),
    Seam(f"{_BLOCKS}.cache_blocks", "most steps can skip it", ("request", "num_computed_tokens")),
    Seam("vllm.outputs:RequestError", "a request fails alone with it", ("code", "message")),
    Seam("vllm.v1.engine.core:EngineCore", "it is given a method that reports its status"),
    Seam(
        f"{_CLIENT}:AsyncMPClient._call_utility_async",
        "the API server asks each engine for its status through it",
        ("method", "args", "engine"),
    ),
    *fields(_REQUEST, "num_output_placeholders", "we back-fill and zero it"),
    *(() if BEFORE_0_35 else fields(_REQUEST, "num_output_placeholder_steps", "we zero it")),
    *fields(_STOCK, "grammar_compile_error_reqs", "a request is failed by an entry there"),
    *fields(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "num_scheduled_tokens",
        "a failed request is hidden there",
    ),
    *fields(f"{_CLIENT}:BackgroundResources", "engine_dead", "a stall is reported as a death"),
    Seam("vllm.v1.engine.core:EngineShutdownState.RUNNING", "an engine that drains is not asked"),
    *fields("uvicorn:Config", "loaded_app", "a server that drains answers 503"),
    *fields(
        "vllm.sampling_params:SamplingParams",
        f"{CLAMPED_FIELDS} seed max_tokens min_tokens thinking_token_budget",
        "it is brought into the engine's range",
    ),
)
