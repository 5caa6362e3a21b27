"""The memory that a layer keeps between steps. A layer declares it, and the host provides it."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels.interface import CacheWriter, Plan

Kernel = TypeVar("Kernel", bound=CacheWriter, covariant=True)


class PagedKV(Generic[Kernel]):
    """A paged KV cache, with the op that reads and writes it. `spec` is this rank's."""

    def __init__(self, spec: AttentionSpec, kernel: Kernel) -> None:
        self.spec, self.kernel = spec, kernel
        self._binding: tuple[KVCache, Plan] | None = None

    def bind(self, cache: KVCache, plan: Plan) -> None:
        self._binding = cache, plan

    @property
    def binding(self) -> tuple[KVCache, Plan]:
        if self._binding is None:
            raise RuntimeError("the model was run before its KV cache was bound")
        return self._binding


State = Mapping[str, PagedKV]
"""By the name that the checkpoint gives the layer, such as model.layers.0.self_attn."""

Provider = Callable[[str, PagedKV], tuple[KVCache, Plan]]
"""Gives a named state its memory, and the plan of the layers that share its block table."""


def bind(state: State, provide: Provider) -> None:
    for name, each in state.items():
        each.bind(*provide(name, each))


def layer_of(name: str) -> int:
    """The index of the block that a state of this name belongs to."""
    return int(name.rpartition("layers.")[2].partition(".")[0])
