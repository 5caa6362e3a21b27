"""How AITER sees the memory that a host allocated for a KV cache.

Its paged assembly wants each block shuffled. A block's bytes stay inside that block, so the host
can still share, copy and free blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from atom_plugin.contract import KVCache
from atom_plugin.kernels.aiter import calls

PACK = 8  # 16-bit elements in a 16-byte load
_BLOCK_SIZE = 16


class HardwareFp8(NamedTuple):
    """How a GPU's matrix units read the bytes of an FP8 cache, which never hold minus zero."""

    dtype: torch.dtype
    gain: float  # what a byte means to us, over what it means to them
    nan: int

    @staticmethod
    def of(arch: str) -> "HardwareFp8":
        if arch == "gfx942":
            return HardwareFp8(torch.float8_e4m3fnuz, 2.0, 0x80)
        return HardwareFp8(torch.float8_e4m3fn, 1.0, 0x7F)

    def scale(self, ours: float, device: torch.device) -> Tensor:
        return torch.full((1,), ours * self.gain, dtype=torch.float32, device=device)


def largest_span() -> int:
    """The bytes of a layer's cache that the paged assembly reaches.

    Past them an old release reads zeros. A newer one has 64-bit addresses, but still works out a
    block's offset in 32 bits, and so reads another block.
    """
    return 2**32 if calls.is_at_least("0.1.20") else 2**31


def for_assembly(cache: KVCache, largest_span: int) -> KVCache | None:
    """The same memory with each head of each block in one piece, or None if that cannot be."""
    keys, values = cache.keys, cache.values
    blocks, heads, block_size, width = keys.shape
    if cache.is_transferred or block_size != _BLOCK_SIZE or keys.stride() != values.stride():
        return None
    if blocks * keys.stride(0) * keys.element_size() > largest_span:
        return None
    piece, value_start = block_size * width, values.storage_offset()
    if keys[0].is_contiguous() or keys[0].transpose(0, 1).is_contiguous():
        head_stride = piece
    elif values.data_ptr() - keys.data_ptr() == width * keys.element_size() and (
        keys.stride()[1:3] in ((2 * piece, 2 * width), (2 * width, 2 * heads * width))
    ):  # each key lies beside its value
        head_stride, value_start = 2 * piece, keys.storage_offset() + piece
    else:
        return None
    strides = keys.stride(0), head_stride, width, 1
    return KVCache(
        keys.as_strided(keys.shape, strides), values.as_strided(keys.shape, strides, value_start)
    )


def shuffled_views(cache: KVCache) -> tuple[Tensor, Tensor]:
    """A cache from `for_assembly`, in the shapes that AITER names."""
    blocks, heads, block_size, width = cache.keys.shape
    return (
        cache.keys.view(blocks, heads, width // PACK, block_size, PACK),
        cache.values.view(blocks, heads, block_size // PACK, width, PACK),
    )
