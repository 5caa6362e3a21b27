import contextlib

import torch
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from atom_plugin.hosts.vllm.cpu import runner_ops
from atom_plugin.hosts.vllm.gpu.worker import AtomGpuWorker
from atom_plugin.hosts.vllm.gpu.wrapper import AtomGpuModel
from atom_plugin.hosts.vllm.model import classes
from tests.gpu.graphs import torch_graphs


class _CapturingCpuWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        runner_ops.install()  # for the one op that the CPU worker itself calls
        torch_graphs.install()
        classes.register(AtomGpuModel)
        # It tells a GPU's all-reduce of the capture, and gloo has nothing to be told.
        GroupCoordinator.graph_capture = lambda _group, context: contextlib.nullcontext(context)
        super().__init__(*args, **kwargs)

    def determine_available_memory(self):
        """As the GPU worker does: one run with no KV cache, and graphs on one that is dropped."""
        init_workspace_manager(self.device)
        self.model_runner.profile_run()
        self.model_runner.profile_cudagraph_memory()
        return 64 << 20

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        from vllm.v1.worker.gpu.warmup import _warmup_kernels

        # A draft model keeps these made-up requests' tokens. vLLM's top-k cannot be interpreted.
        if self.speculative_config and self.speculative_config.method == "draft_model":
            with torch.inference_mode():
                _warmup_kernels(
                    self.model_runner, self.execute_model, self.sample_tokens, greedy=True
                )
        self.model_runner.capture_model()
        times = super().compile_or_warm_up_model()
        assert isinstance(self.model_runner, GPUModelRunner)
        assert isinstance(self.get_model(), AtomGpuModel)
        print("the speculator is", type(self.model_runner.speculator).__name__, flush=True)
        return times


class InterpretedWorker(AtomGpuWorker, _CapturingCpuWorker):
    """Our GPU worker, over a parent that needs no card."""
