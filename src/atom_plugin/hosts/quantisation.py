"""Who serves a quantised model.

A host checks a format against its own kernels, and rewrites its settings for them. So where the
format is ours, the host is shown an unquantised config.
"""

from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.models.registry import ARCHITECTURES
from atom_plugin.weights.formats import INT8_AT_LOAD, ForeignFormat, read_format

_HIDDEN = "atom_quantization_config"
_HOSTS_OWN = "Stock"  # before an architecture's name, it is the host's model that ours replaced


def hosts_own(architecture: str) -> str:
    return _HOSTS_OWN + architecture


def claim(hf_config: Any, asked: str | None) -> str | None:
    """Takes the quantisation if it is ours. Returns what --quantization should be for the host."""
    architecture = (hf_config.architectures or [""])[0]
    stored = getattr(hf_config, "quantization_config", None) or getattr(hf_config, _HIDDEN, None)
    stored = stored.to_dict() if hasattr(stored, "to_dict") else stored  # type: ignore[union-attr]
    if not stored and not asked:
        return None
    if why_not := why_not_ours(architecture, stored, asked):
        # The hosts have such kernels only for a GPU.
        if asked == INT8_AT_LOAD or not on_gpu():
            raise AtomError(why_not)
        if architecture in ARCHITECTURES:
            hf_config.architectures = [hosts_own(architecture)]
        return asked
    setattr(hf_config, _HIDDEN, stored or {"quant_method": INT8_AT_LOAD})
    vars(hf_config).pop("quantization_config", None)
    return None


def why_not_ours(architecture: str, stored: Any, asked: str | None = None) -> str | None:
    try:
        read_format(stored)
    except ForeignFormat as foreign:
        return f"{foreign} by our kernels. Only on a GPU can the host's own model serve it"
    method = str(stored["quant_method"]).lower() if stored else INT8_AT_LOAD
    if architecture not in ARCHITECTURES:
        return f"we have no {architecture}, and cannot serve the host's own in {asked or method}"
    if stored and asked not in (None, method):
        return f"the checkpoint is already in {method}: drop --quantization {asked}"
    if asked not in (None, method):
        return f"we quantise at load only to {INT8_AT_LOAD}: drop --quantization {asked}"
    return None


def fields_of(hf_config: Any) -> dict[str, Any]:
    """The config as our models read it."""
    return {**hf_config.to_dict(), "quantization_config": getattr(hf_config, _HIDDEN, None)}
