"""Which GPU this process has, if any."""

import contextlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from atom_plugin.contract import KVCache, Limits
from atom_plugin.kernels.interface import CacheWriter

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    arch: str  # gfx942, sm90, ...
    compute_units: int

    @classmethod
    def current(cls) -> "Gpu":
        """The GPU that the host gave this worker."""
        index = torch.cuda.current_device()
        card = torch.cuda.get_device_properties(index)
        amd = torch.version.hip is not None
        arch = card.gcnArchName.partition(":")[0] if amd else f"sm{card.major}{card.minor}"
        return cls(torch.device("cuda", index), arch, card.multi_processor_count)


class KernelNames(NamedTuple):
    """Whose kernels a GPU's attention or indexer runs on a given cache, as the log names them."""

    prefill: str
    decode: str


class PagedGpuOp(CacheWriter, Protocol):
    """What a GPU's attention and indexer tell of themselves."""

    multiplies_in_fp8: bool  # it rounds queries and softmax weights as the cache is rounded

    def kernels(self, cache: KVCache) -> KernelNames: ...

    def workspace_bytes(self, limits: Limits) -> int:
        """The most memory that it allocates at once during a step."""


# Triton's interpreter runs the same kernels on CPU tensors, one program after another.
INTERPRETER = Gpu(torch.device("cpu"), "interpreter", 4)


def amd_gpu_present(root: Path = Path("/")) -> bool:
    """Whether the driver lets this process at an AMD GPU, whatever torch makes of it."""
    hidden = any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY)
    if hidden or not (root / "dev/kfd").exists():  # a container sees the host's topology regardless
        return False
    for node in (root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        # Another container's GPU cannot be read, and a CPU is a node too.
        with contextlib.suppress(PermissionError):
            if re.search(r"^simd_count [1-9]", node.read_text(), re.MULTILINE):
                return True
    return False


def torch_has_gpu() -> bool:
    # Unlike is_available, this can answer without starting the runtime, so the host may still fork.
    return torch.cuda.device_count() > 0


def interpreting() -> bool:
    if not find_spec("triton"):
        return False
    import triton

    return triton.knobs.runtime.interpret
