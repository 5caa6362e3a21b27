from vllm import ModelRegistry
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from atom_plugin.hosts.vllm.cpu import runner_ops
from atom_plugin.hosts.vllm.gpu.wrapper import AtomGpuModel
from atom_plugin.hosts.vllm.model.verification import check_caches, verify_and_announce
from atom_plugin.models.registry import ARCHITECTURES
from tests.gpu.graphs import torch_graphs


class InterpretedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        runner_ops.install()  # for the one op that the CPU worker itself calls
        torch_graphs.install()
        for architecture in ARCHITECTURES:
            ModelRegistry.register_model(architecture, AtomGpuModel)
        super().__init__(*args, **kwargs)

    def determine_available_memory(self):
        """As the GPU worker does: one run with no KV cache, and graphs on one that is dropped."""
        init_workspace_manager(self.device)
        self.model_runner.profile_run()
        self.model_runner.profile_cudagraph_memory()
        return 64 << 20

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        check_caches(self.get_model())
        self.model_runner.capture_model()
        times = super().compile_or_warm_up_model()
        assert isinstance(self.model_runner, GPUModelRunner)
        assert isinstance(self.get_model(), AtomGpuModel)
        verify_and_announce(self.vllm_config, self.get_model())
        return times
