"""Which part of a weight each rank holds."""

import math
from collections.abc import Sequence
from dataclasses import replace

from atom_plugin.contract import AttentionSpec, DeltaNetSpec, TensorParallelGroup
from atom_plugin.errors import AtomError
from atom_plugin.weights.formats import GROUP_UNIT


def share(total: int, rank: int, size: int, unit: int = 1) -> slice:
    """One of `size` nearly equal parts, cut at multiples of `unit` if there are enough of those."""
    units = -(-total // unit)
    if units < size:
        unit, units = 1, total
    return slice(units * rank // size * unit, min(units * (rank + 1) // size * unit, total))


def even_share(name: str, total: int, rank: int, size: int, groups: Sequence[int]) -> list[slice]:
    """A rank's part of a matrix's inputs, which are quantised in `groups`: one run, or two.

    Where whole groups would leave the ranks uneven, and it evens them out, each takes a piece of a
    spare group. That comes last, so its groups still start at multiples of their size.
    """
    unit = math.lcm(*groups)
    whole, piece = divmod(total // size, unit)
    fits = piece and unit % piece == 0 and piece % GROUP_UNIT == 0 and total % size == 0
    if not (whole and fits and set(groups) == {unit}):
        own = share(total, rank, size, unit)
        require_whole_groups(name, total, own, groups)
        return [own]
    width = whole * unit
    spare = size * width + rank * piece
    return [slice(rank * width, (rank + 1) * width), slice(spare, spare + piece)]


def require_whole_groups(name: str, total: int, part: slice, groups: Sequence[int]) -> None:
    for group in groups:
        if part.start % group or (part.stop % group and part.stop != total):
            raise AtomError(
                f"{name} is quantised in groups of {group}, which this tensor-parallel size would"
                " split: choose a smaller one"
            )


def expert_share(count: int, rank: int, size: int) -> range:
    check_expert_split(count, size)
    return range(count)[share(count, rank, size)]


def check_expert_split(count: int, size: int) -> None:
    if count % size:
        possible = ", ".join(str(each) for each in range(1, count + 1) if count % each == 0)
        raise AtomError(
            f"{count} experts cannot be dealt to {size} ranks."
            f" These expert-parallel sizes can: {possible}"
        )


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


def delta_net_share(spec: DeltaNetSpec, size: int) -> DeltaNetSpec:
    """That of each rank."""
    check_split(spec.key_heads, spec.key_heads, size, spec.key_heads)
    return replace(spec, key_heads=spec.key_heads // size, value_heads=spec.value_heads // size)


def possible_sizes(heads: int, kv_heads: int, recurrent_heads: int = 0) -> list[int]:
    divisors = (size for size in range(1, heads + 1) if heads % size == recurrent_heads % size == 0)
    return [size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0]


def check_split(heads: int, kv_heads: int, size: int, recurrent_heads: int = 0) -> None:
    if size not in (sizes := possible_sizes(heads, kv_heads, recurrent_heads)):
        what = f"{heads} attention heads with {kv_heads} KV heads"
        if recurrent_heads % size:
            what = f"{recurrent_heads} key heads of the recurrent layers"
        raise AtomError(
            f"{what} cannot be split over {size} ranks."
            f" These tensor-parallel sizes can: {', '.join(map(str, sizes))}"
        )
