"""How a module is stored, in the words that every format is read into."""

from dataclasses import dataclass
from enum import Enum

from atom_plugin.quantised import Element, InputQuant

GROUP_UNIT = 32  # every kernel takes inputs in chunks of this


class Layout(Enum):
    """Whose names and shapes the tensors of packed integers have."""

    AWQ = "awq"
    GPTQ = "gptq"
    COMPRESSED_TENSORS = "compressed-tensors"
    QUARK = "quark"


@dataclass(frozen=True)
class Packing:
    """Of integers that are stored several to a 32-bit word."""

    layout: Layout
    symmetric: bool  # every zero point is the middle code
    act_order: bool = False  # a g_idx must say which group each input is in
    interleaved: bool = False  # a word holds its even codes first
    signed: bool = False  # in two's complement
    zero_points_less_one: bool = False


@dataclass(frozen=True)
class Scheme:
    element: Element
    # The outputs that may share a scale, None being all. The scale's shape says which it is.
    rows: tuple[int | None, ...]
    group: int | None  # and the inputs
    input_quant: InputQuant | None = None
    static: bool = False  # the checkpoint holds the rounding's scale
    packing: Packing | None = None

    @property
    def groups(self) -> list[int]:
        """As `Quantised.groups`."""
        sizes = self.group, self.input_quant.group if self.input_quant else None
        return [size for size in sizes if size]
