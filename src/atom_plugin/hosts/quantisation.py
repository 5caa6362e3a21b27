"""Keeps a checkpoint's quantisation from the host, where the format is ours.

A host checks a format against its own kernels, and rewrites its settings for them. So it is shown
an unquantised config.
"""

from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts.flags import NoEffect, log_no_effect
from atom_plugin.hosts.online_quantisation import SHORTHANDS
from atom_plugin.weights.formats import MOVE_SIDE_CONFIG, ForeignFormat, read_format
from atom_plugin.weights.integers import INTEGER_FORMATS

AT_LOAD = (*INTEGER_FORMATS, *SHORTHANDS)  # our values of --quantization
# The hosts' values for a stored format, besides its own name. They choose among the hosts' kernels.
_KERNELS = {
    "awq": ("auto_awq", "awq_marlin", "marlin", "moe_wna16"),
    "gptq": ("auto_gptq", "gptq_marlin", "marlin", "moe_wna16"),
}
_HIDDEN = "atom_quantization_config"
ONLINE_FIELD = "atom_online_quant_config"  # of the host's config, which takes it to every rank


def stored_format(hf_config: Any) -> Any:
    """The quantization_config, whether or not it has been hidden."""
    stored: Any = getattr(hf_config, "quantization_config", None) or hidden_format(hf_config)
    return stored.to_dict() if hasattr(stored, "to_dict") else stored


def hidden_format(hf_config: Any) -> Any:
    return getattr(hf_config, _HIDDEN, None)


def hide(hf_config: Any, asked: str | None) -> None:
    """`asked` is --quantization."""
    stored = stored_format(hf_config)
    if stored and asked in _KERNELS.get(_method(stored), ()):
        log_no_effect(f"--quantization {asked}", NoEffect.KERNELS)
    if stored or asked in INTEGER_FORMATS:
        setattr(hf_config, _HIDDEN, stored or {"quant_method": asked})
        vars(hf_config).pop("quantization_config", None)


def obstacle(stored: Any, asked: str | None) -> AtomError | None:
    """Why our kernels cannot serve this format with this --quantization, if they cannot."""
    try:
        read_format(stored)
    except ForeignFormat as foreign:
        return AtomError(
            f"{foreign.cause} by our kernels",
            "choose a checkpoint in a format that docs/quantisation.md lists, or a 16-bit one with"
            f" --quantization {' or '.join(AT_LOAD)}",
        )
    if stored:
        method = _method(stored)
        if asked in (None, method, *_KERNELS.get(method, ()), *SHORTHANDS):
            return None
        return AtomError(f"the checkpoint is already in {method}", f"drop --quantization {asked}")
    if asked in (None, *AT_LOAD):
        return None
    if any(asked in (method, *kernels) for method, kernels in _KERNELS.items()):
        return AtomError(
            f"--quantization is {asked}, but config.json has no quantization_config",
            f"drop the flag if the weights are floats, or else {MOVE_SIDE_CONFIG}",
        )
    ours = ", ".join(AT_LOAD)
    return AtomError(f"we quantise at load only to {ours}", f"drop --quantization {asked}")


def is_int4(hf_config: Any) -> bool:
    """Whether the checkpoint is in an INT4 format of ours. Give it the whole config."""
    stored = stored_format(hf_config) or stored_format(getattr(hf_config, "text_config", None))
    try:
        return read_format(stored).has_int4
    except AtomError:
        return False  # `obstacle` says why.


def _method(stored: Any) -> str:
    return str(stored.get("quant_method")).lower()
