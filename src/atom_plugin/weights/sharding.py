"""Which part of a weight each rank holds."""

from atom_plugin.contract import AttentionSpec, TensorParallelGroup
from atom_plugin.errors import AtomError


def share(total: int, rank: int, size: int, unit: int = 1) -> slice:
    """One of `size` nearly equal parts, cut at multiples of `unit` if there are enough of those."""
    units = -(-total // unit)
    if units < size:
        unit, units = 1, total
    return slice(units * rank // size * unit, min(units * (rank + 1) // size * unit, total))


def head_shares(heads: int, kv_heads: int, rank: int, size: int) -> tuple[slice, slice]:
    """A rank's query heads, and the KV heads that they read. Ranks may have a KV head in common."""
    check_split(heads, kv_heads, size)
    first = kv_heads * rank // size
    return share(heads, rank, size), slice(first, first + max(kv_heads // size, 1))


def head_features(spec: AttentionSpec, tp_group: TensorParallelGroup) -> tuple[slice, slice]:
    """As `head_shares`, in features of the queries and of the keys or values."""
    q, kv = head_shares(spec.heads, spec.kv_heads, tp_group.rank, tp_group.size)
    size = spec.head_dim
    return slice(q.start * size, q.stop * size), slice(kv.start * size, kv.stop * size)


def possible_sizes(heads: int, kv_heads: int) -> list[int]:
    divisors = (size for size in range(1, heads + 1) if heads % size == 0)
    return [size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0]


def check_split(heads: int, kv_heads: int, size: int) -> None:
    if size not in (sizes := possible_sizes(heads, kv_heads)):
        possible = ", ".join(map(str, sizes))
        raise AtomError(
            f"{heads} attention heads with {kv_heads} KV heads cannot be split over {size} ranks."
            f" These tensor-parallel sizes can: {possible}"
        )
