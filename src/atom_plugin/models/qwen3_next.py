"""Qwen3-Next: Qwen3.5's forerunner, which stores a delta net's projections in another order."""

from atom_plugin.models.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    interleaves_projections = True
