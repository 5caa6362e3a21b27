"""Finds the scales that a checkpoint has for an FP8 KV cache."""

from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.scaled import read_scale

_KEY_SCALES = ("k_scale", "attn.k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
_VALUE_SCALES = ("v_scale", "attn.v_scale", "v_proj.v_scale", "v_proj.output_scale")
# For attention that is itself computed in FP8, or a cache of expanded keys. We have neither.
_OTHER_SCALES = (
    "q_scale",
    "prob_scale",
    "prob_output_scale",
    *(f"{part}.output_scale" for part in ("q_proj", "q_a_proj", "q_b_proj")),
    *(f"{part}.output_scale" for part in ("kv_a_proj_with_mqa", "kv_b_proj")),
)


def cache_scales(checkpoint: Checkpoint, attention: str, in_use: bool) -> tuple[float, float]:
    """Of an FP8 cache's keys and values: 1 where the checkpoint has none."""

    def take(spellings: tuple[str, ...], default: float) -> float:
        name = checkpoint.either(*(f"{attention}.{each}" for each in spellings))
        if not in_use or name not in checkpoint:
            return default
        scale = read_scale(checkpoint, name, (), divides=True)
        return default if scale.is_meta else float(scale)

    joint = f"{attention}.kv_scale" in checkpoint
    keys = take(_KEY_SCALES, 1.0)
    values = take(_VALUE_SCALES, keys if joint else 1.0)
    checkpoint.discard(
        f"{attention}.{each}" for each in (*_KEY_SCALES, *_VALUE_SCALES, *_OTHER_SCALES)
    )
    return keys, values
