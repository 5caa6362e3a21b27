"""vLLM's GPU worker. It verifies what is in use."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from atom_plugin.hosts import stopping
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST, seams
from atom_plugin.hosts.vllm.gpu import speculator
from atom_plugin.hosts.vllm.model import classes
from atom_plugin.hosts.vllm.model.lora import LoadsAdapters
from atom_plugin.hosts.vllm.model.verification import check_caches, verify_and_announce

SEAMS = (
    Seam(
        "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model",
        "we verify what is in use there",
    ),
    Seam(
        "vllm.v1.attention.backend:AttentionMetadataBuilder._cudagraph_support",
        "our attention says there that it can be captured",
    ),
)
HOST.check([*SEAMS, *seams.CACHE_LAYER, *speculator.SEAMS])
speculator.CHOICE.wrap(speculator.choose)


class AtomGpuWorker(LoadsAdapters, Worker):
    @stopping.exit_on_refusal()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        classes.prepare_worker(self.vllm_config)
        runner = self.model_runner
        runner.use_aux_hidden_state_outputs = False
        super().load_model(*args, **kwargs)
        if isinstance(runner.speculator, speculator.AtomSpeculator):
            runner.speculator.ours = self.get_model().speculator

    @stopping.exit_on_refusal()
    def compile_or_warm_up_model(self) -> Any:
        check_caches(self.get_model())
        times = super().compile_or_warm_up_model()
        verify_and_announce(self.vllm_config, self.get_model())
        return times
