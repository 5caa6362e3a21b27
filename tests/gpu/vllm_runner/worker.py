from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.v1.worker.cpu_worker import CPUWorker

from atom_plugin.hosts.vllm.cpu import runner_ops
from atom_plugin.hosts.vllm.gpu.wrapper import AtomGpuModel
from atom_plugin.hosts.vllm.model.verification import check_caches, verify_and_announce
from atom_plugin.models.registry import ARCHITECTURES


class InterpretedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        runner_ops.install()  # for the one op that the CPU worker itself calls
        for architecture in ARCHITECTURES:
            ModelRegistry.register_model(architecture, AtomGpuModel)
        super().__init__(*args, **kwargs)

    def determine_available_memory(self):
        """As the GPU worker does: one run with no KV cache, one with a cache that is dropped."""
        from vllm.v1.worker.gpu import cudagraph_utils

        runner = self.model_runner
        runner.profile_run()
        with set_current_vllm_config(self.vllm_config):
            cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        runner._dummy_run(1)
        cudagraph_utils._teardown_profiling_state(runner)
        return 64 << 20

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        check_caches(self.get_model())
        times = super().compile_or_warm_up_model()
        assert isinstance(self.model_runner, GPUModelRunner)
        assert isinstance(self.get_model(), AtomGpuModel)
        verify_and_announce(self.vllm_config, self.get_model())
        print("serving on the GPU runner", flush=True)
        return times
