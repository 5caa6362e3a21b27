"""vLLM's CPU worker, with our defaults for threads and memory. It verifies what is in use."""

import os
from typing import Any

import torch
from vllm import envs
from vllm.utils.cpu_resource_utils import parse_id_list

from atom_plugin import machine
from atom_plugin.hosts import kv_memory, loading, report, stopping
from atom_plugin.hosts.vllm import HOST, seams

HOST.check(seams.WORKER)  # before the imports that a moved seam would break

from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

from atom_plugin.hosts.vllm.cpu import runner_ops, sampler  # noqa: E402
from atom_plugin.hosts.vllm.cpu.platform import sizes_own_cache  # noqa: E402
from atom_plugin.hosts.vllm.cpu.speculating_runner import SpeculatingRunner  # noqa: E402
from atom_plugin.hosts.vllm.cpu.steady_runner import SteadyRunner  # noqa: E402
from atom_plugin.hosts.vllm.model import classes  # noqa: E402
from atom_plugin.hosts.vllm.model.lora import LoadsAdapters  # noqa: E402
from atom_plugin.hosts.vllm.model.verification import verify_and_announce  # noqa: E402
from atom_plugin.hosts.vllm.startup import parallelism  # noqa: E402


class AtomWorker(LoadsAdapters, CPUWorker):
    def __init__(self, vllm_config: Any, local_rank: int, *args: Any, **kwargs: Any) -> None:
        self._sizes = parallelism.parallelism_of(vllm_config)
        index = parallelism.local_index(vllm_config, local_rank)
        if envs.VLLM_CPU_OMP_THREADS_BIND == "nobind":
            machine.keep_to_share(index, self._sizes.local_processes)
            if self._sizes.replicas > 1:  # vLLM would want a NUMA node for each.
                vllm_config.parallel_config.assigned_physical_gpu_ids = None
        elif envs.VLLM_CPU_OMP_THREADS_BIND != "auto":
            named = envs.VLLM_CPU_OMP_THREADS_BIND.split("|")[index]
            os.sched_setaffinity(0, parse_id_list(named))
        runner_ops.install()
        sampler.install()
        super().__init__(vllm_config, local_rank, *args, **kwargs)
        self._kv_budget = 0

    def init_device(self) -> None:
        set_num_threads = torch.set_num_threads  # The parent disables it.
        HOST.check(seams.SPECULATING_RUNNER if self.speculative_config else seams.STEADY_RUNNER)
        seams.CPU_RUNNER.replace(SpeculatingRunner if self.speculative_config else SteadyRunner)
        super().init_device()
        torch.set_num_threads = set_num_threads

    @stopping.exit_on_refusal()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        classes.prepare_worker(self.vllm_config)
        super().load_model(*args, **kwargs)
        loading.set_torch_threads(self.get_model())

    def _should_warm_up_model(self) -> bool:
        return False

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None:
            return super().determine_available_memory()
        self._kv_budget = kv_memory.default_budget(self._sizes.local_processes)
        return self._kv_budget

    def update_max_model_len(self, max_model_len: int) -> None:
        wanted = self.model_runner.max_model_len
        if self.rank == 0 and max_model_len < wanted and not sizes_own_cache(self.vllm_config):
            kv_memory.warn_of_shorter_context(wanted, max_model_len, self._kv_budget)
        super().update_max_model_len(max_model_len)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        with kv_memory.LazyZeros():
            super().initialize_from_config(*args, **kwargs)

    @stopping.exit_on_refusal()
    def compile_or_warm_up_model(self) -> Any:
        """vLLM's warm-up runs real requests, so what would break on the first one breaks here."""
        times = super().compile_or_warm_up_model()
        if self.model_runner.is_last_pp_rank and self.model_config.runner_type == "generate":
            report.require_ours("sampler", type(self.model_runner.sampler), sampler.AtomSampler)
        verify_and_announce(self.vllm_config, self.get_model())
        return times
