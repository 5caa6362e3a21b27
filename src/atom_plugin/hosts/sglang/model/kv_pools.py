"""SGLang's KV memory, mapped lazily and seen through our views."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.hosts.kv_memory import LazyZeros
from atom_plugin.hosts.loading import HostedModel
from atom_plugin.hosts.sglang import seams


class LazyPool:
    def _create_buffers(self) -> None:
        with LazyZeros():
            super()._create_buffers()  # type: ignore[misc]

    def _init_kv_copy_and_warmup(self) -> None:
        """Only the verification of a tree moves KV."""

    def move_kv_cache(self, *_: Any) -> None:
        raise RuntimeError(
            "atom: SGLang's KV moves know neither our layout nor what lies beside it"
        )


class AtomKVPool(LazyPool, MHATokenToKVPool):
    pass


class AtomLatentPool(LazyPool, MLATokenToKVPool):
    """Whatever copies its latents also copies the indexers' keys."""

    @functools.cached_property
    def index_keys(self) -> list[Tensor]:
        return []

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        addresses, sizes, page_sizes = super().get_contiguous_buf_infos()
        return (
            addresses + [keys.data_ptr() for keys in self.index_keys],
            sizes + [keys.nbytes for keys in self.index_keys],
            page_sizes + [keys[0].nbytes * self.page_size for keys in self.index_keys],
        )

    def get_cpu_copy(self, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        latents = super().get_cpu_copy(indices, *args, **kwargs)
        return latents, [keys[indices].cpu() for keys in self.index_keys]

    def load_cpu_copy(self, copy: Any, indices: Tensor, *args: Any, **kwargs: Any) -> None:
        latents, index_keys = copy
        super().load_cpu_copy(latents, indices, *args, **kwargs)
        for keys, saved in zip(self.index_keys, index_keys, strict=True):
            keys[indices] = saved.to(keys.device)


def views(pool: Any, layer: int | None, spec: AttentionSpec, is_transferred: bool) -> KVCache:
    """An indexer's keys lie beside the pool, in the same slots. So does a draft's KV: no layer."""

    def paged(buffer: Tensor) -> Tensor:
        buffer = buffer.view(spec.cache_dtype)
        if buffer.ndim == 4:  # SGLang's head-major layout
            return buffer
        if buffer.is_cpu and not is_transferred:  # Only our kernels read it, a head at a time.
            _, heads, width = buffer.shape
            return buffer.view(heads, -1, pool.page_size, width).transpose(0, 1)
        return buffer.unflatten(0, (-1, pool.page_size)).transpose(1, 2)

    def beside() -> Tensor:
        shape = pool.size + pool.page_size, spec.kv_heads, spec.head_dim
        with LazyZeros():
            buffer = torch.zeros(shape, dtype=spec.cache_dtype, device=pool.device)
        if is_transferred:
            pool.index_keys.append(buffer)
        return buffer

    is_beside = layer is None or spec.is_indexer
    if spec.latent is None:
        halves = (beside(), beside()) if is_beside else pool.get_kv_buffer(layer)
        cache = KVCache(paged(halves[0]), paged(halves[1]))
    else:
        cache = KVCache.within(paged(beside() if is_beside else pool.get_key_buffer(layer)), spec)
    return dataclasses.replace(cache, is_transferred=is_transferred)


def install() -> None:
    seams.TOKEN_BYTES.wrap(_token_bytes)


def _token_bytes(stock: Callable[..., int], sizer: Any, kvc: Any, *args: Any, **kwargs: Any) -> int:
    if isinstance(kvc.model, HostedModel):
        return sum(state.spec.bytes_per_token for state in kvc.model.state.values())
    return stock(sizer, kvc, *args, **kwargs)
