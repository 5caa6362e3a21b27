from atom_plugin.hosts.vllm.cpu.platform import AtomPlatform


class InterpretedPlatform(AtomPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def graph_pool_handle(cls):
        return None

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        from vllm.config import CUDAGraphMode

        super().apply_config_platform_defaults(vllm_config)
        compilation = vllm_config.compilation_config
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.decode_cudagraph_capture_request_sizes = [2, 4]  # so that 1 and 3 are padded

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "auto"
        sizes = vllm_config.compilation_config.cudagraph_capture_sizes
        super().check_and_update_config(vllm_config)  # which drops them, as a CPU has no graphs
        vllm_config.compilation_config.cudagraph_capture_sizes = sizes
        vllm_config.parallel_config.worker_cls = "tests.gpu.vllm_runner.worker.InterpretedWorker"
        vllm_config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "atom_plugin.hosts.vllm.gpu.attention.AtomGpuAttentionBackend"
