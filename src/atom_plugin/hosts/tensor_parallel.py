"""Tensor parallelism over a host's own process group, or on a CPU through shared memory."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin import machine
from atom_plugin.contract import AllReduceNorm, TensorParallelGroup
from atom_plugin.errors import AtomError
from atom_plugin.kernels import selection
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.cpu.ranks import SharedMemoryGroup
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.log import logger
from atom_plugin.topology import Node
from atom_plugin.weights.sharding import check_split


class HostTensorParallelGroup(TensorParallelGroup):
    def __init__(self, group: Any) -> None:
        """Both hosts call it a GroupCoordinator."""
        self._group = group
        self.rank, self.size = group.rank_in_group, group.world_size
        if self.size == 1:
            # Each of the host's unused groups has one, which wakes 100 times a second.
            machine.demote_threads("gloo_tcp_loop")

    def all_reduce(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return self._group.all_reduce(x)
        # Gloo's own sum takes the ranks in an order that depends on where a row is in the batch.
        first, *rest = self._gathered(x)
        return x.copy_(sum(rest, start=first.float()))

    def all_reduce_norm(self, like: Tensor) -> AllReduceNorm | None:
        if self.size == 1 or selection.backend().name != "aiter":
            return None
        from atom_plugin.kernels.aiter.all_reduce import AiterAllReduceNorm

        try:
            fused = AiterAllReduceNorm(self._aiters_communicator(), self.all_reduce, like)
        except Unsupported as reason:
            logger.info("atom: the all-reduce is not fused with the norm: %s", reason)
            return None
        logger.info(
            "atom: the all-reduce is fused with the norm up to %d tokens", fused.most_tokens
        )
        return fused

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.cat(self._gathered(x), dim=1) if x.is_cpu else self._group.all_gather(x, dim=1)

    def _aiters_communicator(self) -> Any:
        """SGLang holds it as it is, and vLLM in a wrapper of its own."""
        of_device = getattr(self._group, "device_communicator", None)
        wrapper = getattr(of_device, "aiter_ar_comm", None)
        found = wrapper.aiter_ca if wrapper else getattr(self._group, "ca_comm", None)
        if not hasattr(found, "custom_fused_ar_rms") or getattr(found, "disabled", True):
            raise Unsupported("the host does not use AITER's. vLLM needs VLLM_ROCM_USE_AITER=1")
        return found

    def _gathered(self, x: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [x]
        parts = [torch.empty_like(x) for _ in range(self.size)]
        torch.distributed.all_gather(parts, x, group=self._group.cpu_group)
        return parts


def fastest_group(group: Any, local_processes: int) -> TensorParallelGroup:
    """For the ranks of the host's `group`, all of which must ask."""
    hosts, backend = HostTensorParallelGroup(group), selection.backend()
    if not 1 < hosts.size <= local_processes or not isinstance(backend, CpuBackend):
        return hosts
    # The host has given gloo its own timeout flag, which thus keeps its meaning.
    timeout = group.cpu_group._get_backend(backend.device).options._timeout
    try:
        shared = SharedMemoryGroup(backend.library, hosts, timeout.total_seconds())
    except Unsupported as reason:
        logger.warning("atom: the ranks sum over gloo, which is slower, because %s", reason)
        return hosts
    if hosts.rank == 0:
        logger.info("atom: the ranks sum through shared memory")
    return shared


def size_for_nodes(hf_config: Any, size: int, nodes_each: int) -> int:
    """The largest size that gives each rank whole NUMA nodes, if today's have `nodes_each`."""
    for factor in range(nodes_each, 1, -1):
        if nodes_each % factor == 0:
            with contextlib.suppress(AtomError):
                check_heads(hf_config, size * factor)
                return size * factor
    return size


def advise_on_size(hf_config: Any, size: int, threads: int, nodes: Sequence[Node]) -> None:
    """`threads` and `nodes` are one rank's."""
    if len(nodes) == 1 or threads <= max(len(node.cores) for node in nodes):
        return
    if (better := size_for_nodes(hf_config, size, len(nodes))) > size:
        logger.info(
            "atom: a rank's %d threads span %d NUMA nodes. Ranks that keep their weights, KV cache"
            " and threads within fewer should be faster: pass --tensor-parallel-size %d",
            threads,
            len(nodes),
            better,
        )


def check_heads(hf_config: Any, size: int) -> None:
    heads = hf_config.num_attention_heads
    kv_heads = getattr(hf_config, "num_key_value_heads", None) or heads
    check_split(heads, kv_heads, size, getattr(hf_config, "linear_num_key_heads", 0))
