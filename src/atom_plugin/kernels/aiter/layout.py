"""The shuffled KV layout of AITER's assembly, laid over the memory that a host allocated.

A block's bytes stay inside that block, so the host can still share, copy and free blocks.
"""

from torch import Tensor

from atom_plugin.contract import KVCache

PACK = 8  # 16-bit elements in a 16-byte load
_BLOCK_SIZE = 16
_LARGEST_SPAN = 2**32  # the assembly takes its strides as 32-bit counts of bytes


def for_assembly(cache: KVCache) -> KVCache | None:
    """The same memory with each head of each block in one piece, or None if that cannot be."""
    keys, values = cache.keys, cache.values
    blocks, heads, block_size, width = keys.shape
    if block_size != _BLOCK_SIZE or keys.stride() != values.stride():
        return None
    if blocks * keys.stride(0) * keys.element_size() > _LARGEST_SPAN:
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
