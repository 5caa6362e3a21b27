"""The memory that a layer keeps between steps. A layer declares it, and the host provides it."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from atom_plugin.contract import AttentionSpec, DeltaNetSpec, KVCache, RecurrentCache
from atom_plugin.kernels.interface import CacheWriter, DeltaNet, Plan

Kernel = TypeVar("Kernel", bound=CacheWriter, covariant=True)
Cache = TypeVar("Cache")


class _Provided(Generic[Cache]):
    _binding: tuple[Cache, Plan] | None = None

    def bind(self, cache: Cache, plan: Plan) -> None:
        self._binding = cache, plan

    @property
    def binding(self) -> tuple[Cache, Plan]:
        if self._binding is None:
            raise RuntimeError("the model was run before its KV cache was bound")
        return self._binding


class PagedKV(_Provided[KVCache], Generic[Kernel]):
    """A paged KV cache, with the op that reads and writes it. `spec` is this rank's."""

    def __init__(self, spec: AttentionSpec, kernel: Kernel) -> None:
        self.spec, self.kernel = spec, kernel


class RecurrentState(_Provided[RecurrentCache]):
    """A slot for each sequence, whatever its length, with the op that advances it."""

    def __init__(self, spec: DeltaNetSpec, kernel: DeltaNet) -> None:
        self.spec, self.kernel = spec, kernel


Declared = Mapping[str, PagedKV | RecurrentState]
"""By the name that the checkpoint gives the layer, such as model.layers.0.self_attn."""

State = Mapping[str, PagedKV]

Provider = Callable[[str, PagedKV], tuple[KVCache, Plan]]
"""Gives a named state its memory, and the plan of the layers that share its block table."""

RecurrentProvider = Callable[[str, RecurrentState], tuple[RecurrentCache, Plan]]


def paged(declared: Declared) -> dict[str, PagedKV]:
    return {name: each for name, each in declared.items() if isinstance(each, PagedKV)}


def recurrent(declared: Declared) -> dict[str, RecurrentState]:
    return {name: each for name, each in declared.items() if isinstance(each, RecurrentState)}


def bind(state: State, provide: Provider) -> None:
    for name, each in state.items():
        each.bind(*provide(name, each))


def layer_of(name: str) -> int:
    """The index of the block that a state of this name belongs to."""
    return int(name.rpartition("layers.")[2].partition(".")[0])
