"""Tile sizes for each architecture.

They compile without register spills (but for fp32 and latent attention on gfx1201), and have not
been timed on these GPUs.
"""

from dataclasses import dataclass, replace

SMALLEST_DOT = 16  # matrix instructions take nothing narrower
PROGRAMS_PER_UNIT = 4  # a decode splits its keys or inputs until each compute unit has this many


@dataclass(frozen=True)
class Tile:
    rows: int  # of queries, or of activations
    columns: int  # keys, or outputs
    warps: int
    stages: int = 1

    def narrowed(self, factor: int) -> "Tile":
        """For operands `factor` times as wide as those that the table is written for."""
        rows, columns = (max(SMALLEST_DOT, n // max(1, factor)) for n in (self.rows, self.columns))
        return replace(self, rows=rows, columns=columns)


@dataclass(frozen=True)
class Tiles:
    """For 16-bit operands, and heads of up to 128 features."""

    prefill: Tile
    decode: Tile
    head: Tile
    experts: Tile
    quantised: Tile = Tile(32, 64, 4)  # it holds a second set of sums, and the decoded weights
    fp8_prefill: Tile = Tile(32, 32, 4)
    verify: Tile = Tile(32, 32, 4)  # a token and its drafts, under each head of a KV group
    latent: Tile = Tile(16, 16, 4)  # rows are heads, each with 512 sums
    expanded: Tile = Tile(64, 32, 4)  # latent prefill, whose keys have 192 features


_TILES = {
    # MI300: 64 KiB of LDS.
    "gfx942": Tiles(Tile(128, 64, 4), Tile(16, 64, 4), Tile(64, 128, 4, 2), Tile(64, 128, 4, 2)),
    # MI350: 160 KiB of LDS.
    "gfx950": Tiles(Tile(128, 64, 4), Tile(16, 128, 4), Tile(128, 128, 8, 2), Tile(64, 128, 4, 2)),
    # Radeon RX 9070: waves of 32 lanes, with half the registers each.
    "gfx1201": Tiles(Tile(64, 32, 4), Tile(16, 64, 4), Tile(64, 64, 4), Tile(32, 64, 4)),
}


def tiles_for(arch: str) -> Tiles:
    """An architecture that is not listed gets the smallest."""
    return _TILES.get(arch, _TILES["gfx1201"])


def dot_size(size: int) -> int:
    """The power of two that a matrix dimension is padded to."""
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())
