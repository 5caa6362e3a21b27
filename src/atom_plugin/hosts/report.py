"""What start-up tells the operator once it has verified what is in use."""

import os
from typing import TYPE_CHECKING

from atom_plugin.errors import AtomError
from atom_plugin.hosts.seams import Host
from atom_plugin.log import logger
from atom_plugin.topology import count_cores

if TYPE_CHECKING:
    import torch

    from atom_plugin.hosts.parallelism import Parallelism
    from atom_plugin.models.model import Model


def require_ours(role: str, in_use: type, ours: type) -> None:
    """Both hosts log a plugin's failure and go on with their own code: this catches that."""
    if not issubclass(in_use, ours):
        name = f"{in_use.__module__}.{in_use.__qualname__}"
        raise AtomError(
            f"the plugin was asked for, but the {role} in use is {name}",
            "remove the flag or the other plugin that chose it",
        )


def announce(host: Host, scheduler: str) -> None:
    """The `atom: active` line, where only the scheduler is ours."""
    _log_active(host, backend="host", isa="host", model="host", scheduler=scheduler)


def announce_model(
    host: Host,
    scheduler: str,
    decoder: "Model | None",
    dtype: "torch.dtype",
    sizes: "Parallelism",
    speculation: str = "none",
) -> None:
    """The `atom: active` line, where the kernels are ours. A fallback model has no decoder."""
    import torch

    from atom_plugin.kernels import selection
    from atom_plugin.kernels.cpu.backend import CpuBackend

    backend, dtype_name = selection.backend(), str(dtype).removeprefix("torch.")
    threads = torch.get_num_threads()
    if decoder and isinstance(backend, CpuBackend):
        threads = backend.library.threads
        warn_if_openmp_confines()
    _log_active(
        host,
        backend=backend.name,
        isa=backend.isa,
        model=type(decoder.family).__name__ if decoder else "host",
        scheduler=scheduler,
        dtype=dtype_name,
        weights=decoder.build.matrices.weight_format if decoder else dtype_name,
        kv_dtype="fp8" if decoder and decoder.build.fp8_cache else dtype_name,
        ranks=sizes.tp_size,
        threads=threads,
        speculation=speculation,
        stages=sizes.stages,
        replicas=sizes.replicas,
        expert_ranks=sizes.ep_size,
        nodes=sizes.nodes,
    )


def warn_if_openmp_confines() -> None:
    """OpenMP binds the thread that imports torch, and every thread and process inherits that."""
    if os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") != "nobind":
        return  # vLLM has set these variables, to the cores that the operator chose
    names = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
    given = [name for name in names if os.environ.get(name, "").lower() not in ("", "false")]
    if given and count_cores(os.sched_getaffinity(0)) == 1:
        logger.warning(
            "atom: %s has confined this process to one core. Unset it: we pin our own threads",
            " or ".join(given),
        )


def warn_of_fallback(architecture: str) -> None:
    logger.warning(
        "atom: we have no %s, so the host's own model serves it, with our attention and sampling."
        " It is slower, and not batch-invariant.",
        architecture,
    )


def warn_of_text_part(architecture: str) -> None:
    logger.warning("atom: only the text model of %s is served, and no images", architecture)


def _log_active(host: Host, **fields: object) -> None:
    """Operators and scripts look for this line, so a new field goes at its end."""
    host.warn_if_untested()
    pairs = " ".join(f"{name}={value}" for name, value in fields.items())
    logger.info("atom: active host=%s-%s %s", host.package, host.version, pairs)
