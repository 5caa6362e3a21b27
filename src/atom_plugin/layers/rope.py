"""Rotary position embeddings (RoPE): the table of angles, under each scaling in use."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from atom_plugin.errors import AtomError, ConfigError
from atom_plugin.log import logger

Rope = Mapping[str, Any]
Scaled = tuple[Tensor, float]  # frequencies, and a factor on the cosines and sines

_FIELDS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "attention_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "short_factor",
    "long_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "mscale",
    "mscale_all_dim",
    "apply_yarn_scaling",
    "finetuned",  # says how a YaRN model was trained, and changes nothing
}


def cos_sin_table(rope: Rope, width: int, context: int) -> Tensor:
    """fp32 [context, width]: cosines, then sines. `rope` comes from `Config.rope`."""
    kind = rope["rope_type"]
    if kind not in _SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported, only: {', '.join(_SCALINGS)}")
    if rope.get("apply_yarn_scaling") is False:  # as vLLM reads Mistral's params.json
        rope = {"attention_factor": 1.0, **rope}
    if unknown := sorted(set(rope) - _FIELDS):
        raise ConfigError(f"config.json: the RoPE option {', '.join(unknown)} is not supported")
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    try:
        frequencies, gain = _SCALINGS[kind](frequencies, rope, context)
    except KeyError as error:
        raise ConfigError(f"config.json: RoPE scaling {kind!r} needs {error}") from error
    angles = torch.outer(torch.arange(context).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin_()], dim=1).mul_(gain)


def neox_order(width: int, start: int, interleaved: int, heads: range = range(1)) -> list[int]:
    """The order of these heads' features in which our kernels rotate the right pairs.

    From `start`, the checkpoint has `interleaved` features that are paired with their neighbours.
    Queries and keys are reordered alike, so their product stays the same.
    """
    end = start + interleaved
    order = [*range(start), *range(start, end, 2), *range(start + 1, end, 2), *range(end, width)]
    return [head * width + i for head in heads for i in order]


def yarn_mscale(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(_stretch(rope), 1))


def _plain(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    return frequencies / rope["factor"], 1.0


def _llama3(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if high < low:
        raise ConfigError("config.json: high_freq_factor is below low_freq_factor")
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept), 1.0


def _yarn(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    pairs, factor, gain = len(frequencies), _stretch(rope), functools.partial(yarn_mscale, rope)

    def pair_that_turns(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return pairs * math.log(wavelength / math.tau, rope["rope_theta"])

    low = pair_that_turns(rope.get("beta_fast", 32))
    high = pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((torch.arange(pairs).float() - low) / (high - low or 0.001)).clamp(0, 1)
    weighted = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if weighted else gain(1)
    scaled = torch.lerp(frequencies, frequencies / factor, slowed)
    return scaled, rope.get("attention_factor", implied)


def _dynamic(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    _require_fixed_angles(rope, context, rope["max_position_embeddings"])
    return frequencies, 1.0


def _longrope(frequencies: Tensor, rope: Rope, context: int) -> Scaled:
    """Cached keys cannot change their angles as a request grows, so the context picks the set."""
    trained = rope["original_max_position_embeddings"]
    name = "long_factor" if context > trained else "short_factor"
    if len(rope[name]) != len(frequencies):
        raise ConfigError(f"config.json: {name} must have {len(frequencies)} entries")
    if rope[name] != rope["short_factor"]:
        logger.warning(
            "atom: every request gets LongRoPE's long factors, as under vLLM's own model. For the"
            " short ones, serve at most %d tokens of context",
            trained,
        )
    implied = math.sqrt(1 + math.log(max(_stretch(rope), 1), trained))
    scaled = frequencies / torch.tensor(rope[name], dtype=torch.float32)
    return scaled, rope.get("attention_factor", implied)


def _stretch(rope: Rope) -> float:
    implied = rope["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return rope.get("factor", implied)


def _require_fixed_angles(rope: Rope, context: int, longest: int) -> None:
    if context > longest:
        raise AtomError(
            f"RoPE scaling {rope['rope_type']!r} changes its angles past {longest} tokens, which"
            f" cached keys cannot follow: pass --max-model-len {longest} (vLLM) or"
            f" --context-length {longest} (SGLang)"
        )


_SCALINGS: dict[str, Callable[[Tensor, Rope, int], Scaled]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _dynamic,
    "longrope": _longrope,
}
