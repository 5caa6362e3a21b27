"""Builds one rank of our model on the meta device, with the code that start-up uses."""

import dataclasses
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits, Mesh, TensorParallelGroup
from atom_plugin.hosts.parallelism import Parallelism
from atom_plugin.kernels import selection
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import refusing_unsupported
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify.checked import CheckedBackend
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.state import State
from atom_plugin.models.loading import Source, load_model
from atom_plugin.models.model import WHOLE, Uses
from atom_plugin.settings import Settings
from atom_plugin.speculation.config import Speculation
from atom_plugin.speculation.loading import load_speculator, target_part

_META = torch.device("meta")


@dataclass(frozen=True)
class MetaRank:
    state: State
    backend: CheckedBackend
    weight_format: str
    weight_bytes: int  # all that the ops hold, as they have packed it
    buffer_bytes: int  # the layers' activations, for the largest step
    recurrent_bytes: int  # of one request

    @property
    def specs(self) -> list[AttentionSpec]:
        return [each.spec for each in self.state.values()]


class Rank(TensorParallelGroup):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size


def end_meshes(sizes: Parallelism) -> list[Mesh]:
    """Only the first rank has the biases of a sum, and the last has the widest of uneven shares."""
    ranks = sizes.tp_size * (sizes.replicas if sizes.replicas_share_experts else 1)
    return [
        Mesh(
            Rank(rank % sizes.tp_size, sizes.tp_size),
            Rank(rank, ranks) if sizes.replicas_share_experts else None,
            sizes.ep_size,
        )
        for rank in sorted({0, ranks - 1})
    ]


def reference_backend() -> CheckedBackend:
    """It keeps weights in the formats that the CPU's kernels do, which cannot be built here."""
    return CheckedBackend([ReferenceBackend(_META)], Gpu(_META, "cpu", 1), forced=False)


def gpu_backend() -> CheckedBackend:
    gpu, asked = dataclasses.replace(Gpu.current(), device=_META), Settings.from_env().backend
    return CheckedBackend(selection.gpu_backends(gpu, asked), gpu, forced=asked is not None)


def build(
    source: Source,
    dtype: torch.dtype,
    backend: CheckedBackend,
    limits: Limits,
    mesh: Mesh,
    fp8_cache: bool = False,
    speculation: Speculation | None = None,
    draft: Source | None = None,
    layers: range | None = None,
    uses: Uses = WHOLE.uses,
) -> MetaRank:
    """Raises what start-up would, for every option, name and shape. A drafter counts too."""
    gc.freeze()  # so that `get_objects` lists only what is made from here on
    try:
        with _META:
            part = dataclasses.replace(
                target_part(speculation, source.fields), layers=layers, uses=uses
            )
            model = load_model(source, dtype, backend, limits, mesh, fp8_cache, part)
            drafter = load_speculator(speculation, draft, model).drafter if speculation else None
        gc.collect()
        made = gc.get_objects()
    finally:
        gc.unfreeze()
    if not selection.on_gpu() and selection.backend().name == "cpu":
        with refusing_unsupported():  # Its other ops read their weights, and refuse none.
            selection.backend().attention(next(iter(model.state.values())).spec)
    held = _bytes(each for each in made if type(each) is torch.Tensor)
    buffers = _bytes(buffer for each in made if type(each) is Builder for buffer in each.buffers)
    state = {**model.state, **(drafter.state if drafter else {})}
    recurrent = sum(4 * each.spec.slot_size for each in model.recurrent_state.values())
    weight_format = model.build.matrices.weight_format
    return MetaRank(state, backend, weight_format, held - buffers, buffers, recurrent)


@dataclass(frozen=True)
class Kernels:
    """Both are by kind of op."""

    backends: dict[str, str]  # joined by + where its shapes or steps differ
    notes: dict[str, list[str]]


def cpu_kernels(rank: MetaRank) -> dict[str, str]:
    kinds = sorted({_kind(problem) for problem in rank.backend.choices})
    return dict.fromkeys(kinds, selection.backend().name)


def gpu_kernels(
    ranks: Iterable[MetaRank], cache_for: Callable[[AttentionSpec], KVCache]
) -> Kernels:
    """An op with a cache has the last word, since the cache's size and layout pick its kernels."""
    backends: dict[str, set[str]] = defaultdict(set)
    notes: dict[str, set[str]] = defaultdict(set)
    for rank in ranks:
        for problem, choice in rank.backend.choices.items():
            notes[_kind(problem)].update(f"not {reason}" for reason in choice.passed_over)
            if _kind(problem) not in ("attention", "indexer"):
                backends[_kind(problem)].add(choice.backend.name)
        for state in {each.spec: each for each in rank.state.values()}.values():
            kind = "indexer" if state.spec.is_indexer else "attention"
            names = state.kernel.kernels(cache_for(state.spec))  # type: ignore[attr-defined]
            backends[kind].update(name.split()[0] for name in names)
            notes[kind].add(f"prefill on {names.prefill}, decode on {names.decode}")
    return Kernels(
        {kind: "+".join(sorted(backends[kind])) for kind in sorted(backends)},
        {kind: sorted(notes[kind], reverse=True) for kind in sorted(notes) if notes[kind]},
    )


def _kind(problem: str) -> str:
    return problem.partition("(")[0]


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Views of one tensor count once."""
    storages = {tensor.untyped_storage() for tensor in tensors if tensor.is_meta}
    return sum(storage.nbytes() for storage in storages)
