from atom_plugin.hosts.vllm.cpu.platform import AtomPlatform


class InterpretedPlatform(AtomPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "auto"
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "tests.gpu.vllm_runner.worker.InterpretedWorker"
        vllm_config.compilation_config.max_cudagraph_capture_size = 4  # sizes the first cache
        vllm_config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "atom_plugin.hosts.vllm.gpu.attention.AtomGpuAttentionBackend"
