"""Which back end serves this process."""

import functools

import torch

from atom_plugin.errors import AtomError
from atom_plugin.kernels import gpu
from atom_plugin.kernels.interface import Backend
from atom_plugin.log import logger
from atom_plugin.settings import Settings

_GPU_BACKENDS = ("aiter", "triton")
_UNUSABLE_GPU = (
    "this machine has an AMD GPU, but torch {version} cannot use it. {fix}."
    " To serve on the CPU instead, set ATOM_BACKEND=cpu"
)
_INSTALL = (
    "Install the host's ROCm build, which brings its own torch: in our repository, run"
    " `docker build -f docker/vllm.Dockerfile .` (or sglang.Dockerfile), or see docs/rocm.md"
)
_PERMISSIONS = (
    "It is a ROCm build, so check that `rocminfo` lists the GPU: this user needs the video and"
    " render groups, and a container needs --device /dev/kfd --device /dev/dri"
)


@functools.cache
def backend() -> Backend:
    settings = Settings.from_env()
    if device := _device():
        from atom_plugin.kernels.verify.checked import CheckedBackend

        backends = gpu_backends(device, settings.backend)
        return CheckedBackend(backends, device, forced=settings.backend is not None)
    if settings.backend == "reference":
        from atom_plugin.kernels.reference.backend import ReferenceBackend

        return ReferenceBackend()
    from atom_plugin.kernels.cpu.backend import CpuBackend

    return CpuBackend(settings.isa)


def on_gpu() -> bool:
    """Whether the host must run on a GPU. Safe to ask before it forks or picks a device."""
    asked = Settings.from_env().backend
    if asked not in (None, *_GPU_BACKENDS) or (asked and gpu.interpreting()):
        return False
    if gpu.torch_has_gpu():
        return True
    if gpu.amd_gpu_present():
        fix = _INSTALL if torch.version.hip is None else _PERMISSIONS
        raise AtomError(_UNUSABLE_GPU.format(version=torch.__version__, fix=fix))
    if asked:
        raise AtomError(f"ATOM_BACKEND={asked} needs a GPU, and torch finds none")
    return False


def unchecked_backends() -> list[Backend]:
    """Those that `backend` chooses from, each on its own."""
    device = _device()
    return gpu_backends(device, Settings.from_env().backend) if device else [backend()]


def _device() -> gpu.Gpu | None:
    if on_gpu():
        return gpu.Gpu.current()
    return gpu.INTERPRETER if Settings.from_env().backend in _GPU_BACKENDS else None


def gpu_backends(device: gpu.Gpu, asked: str | None) -> list[Backend]:
    """In order of preference."""
    from atom_plugin.kernels.triton.backend import TritonBackend

    ours = TritonBackend(device)
    if asked == "triton" or (asked is None and not device.arch.startswith("gfx")):
        return [ours]
    from atom_plugin.kernels.aiter.backend import AiterBackend
    from atom_plugin.kernels.aiter.calls import import_failure

    failure = import_failure()
    if failure is None:
        return [AiterBackend(device), ours]
    if asked:
        raise AtomError(f"ATOM_BACKEND=aiter, but {failure}. AMD's package is amd-aiter")
    logger.warning("atom: serving on our Triton kernels alone, because %s", failure)
    return [ours]
