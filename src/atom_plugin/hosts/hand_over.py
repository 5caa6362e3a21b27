"""Whose model serves a checkpoint. Start-up and the doctor both ask here.

Ours, if we have its family and its format. Otherwise on a GPU it is handed over whole to the host,
and on a CPU, where the host has no kernels, the host's model falls back on our attention.
"""

from typing import Any

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts import quantisation
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.log import logger
from atom_plugin.models.config_file import served_text, text_part
from atom_plugin.models.registry import ARCHITECTURES, HYBRIDS, ONCE_HANDED_OVER
from atom_plugin.weights.online_config import ONLINE_CONFIG


def is_ours(hf_config: Any) -> bool:
    """For a model that has not been handed over. Otherwise it falls back."""
    return _architecture(served_text(hf_config)) in ARCHITECTURES


def is_our_hybrid(hf_config: Any) -> bool:
    return _architecture(served_text(hf_config)) in HYBRIDS


def reason_for(architecture: str, stored: Any, asked: str | None) -> str | None:
    """Why the model must be handed over, if it must. Refuses one that nobody here can serve.

    `stored` is its quantization_config, and `asked` is --quantization.
    """
    host_can_serve = on_gpu() and asked not in quantisation.AT_LOAD
    if architecture in ARCHITECTURES:
        obstacle = quantisation.obstacle(stored, asked)
        if obstacle and not host_can_serve:
            raise obstacle
        return obstacle.cause if obstacle else None
    if host_can_serve:
        return f"we have no {architecture}"
    if stored or asked:
        raise AtomError(
            f"we have no {architecture}, and cannot serve the host's own model quantised",
            f"drop --quantization {asked}" if asked else "choose its 16-bit checkpoint",
        )
    return None


def served_part(hf_config: Any, is_enough: bool) -> Any:
    """The config that we would serve: of a multimodal model, that of its text model.

    On a GPU the host could serve it all. So there we take it only if that `is_enough`: no images
    are wanted, or the host's tower will hand them to us.
    """
    text = text_part(hf_config) if is_enough or not on_gpu() else None
    return text or hf_config


def instead_of_refusing(hf_config: Any) -> bool:
    """Whether the host gets this model if we refuse the command line. Give it the whole config."""
    # A release handed over INT4 checkpoints too.
    return on_gpu() and (
        _architecture(hf_config) in ONCE_HANDED_OVER or quantisation.is_int4(hf_config)
    )


def if_needed(hf_config: Any, asked: str | None, unschedulable: str, refused: str | None) -> bool:
    """Hands the model over if it must be.

    `unschedulable` names what our scheduler refuses, and `refused` is the cause of a refusal that
    it is handed over instead of.
    """
    reason = _reason_for_config(hf_config, asked) or refused
    if reason is None:
        return False
    activation.step_back("off" if unschedulable else "scheduler")
    logger.warning(
        "atom: %s, so the host serves this model with its own code and kernels. %s",
        reason,
        (
            f"With {unschedulable}, its scheduler too"
            if unschedulable
            else "Only the scheduler is ours"
        ),
    )
    return True


def require_ours_to_quantise(hf_config: Any, asked: str | None) -> None:
    """For an online_quant_config, which no host would act on."""
    reason: str | None = f"we have no {_architecture(hf_config)}"
    if is_ours(hf_config):
        reason = _reason_for_config(hf_config, asked)
    if reason:
        raise AtomError(
            f"{reason}, and only our own models can be quantised at load",
            f"drop {f'--quantization {asked}' if asked in quantisation.AT_LOAD else ONLINE_CONFIG}",
        )


def claim_quantisation(hf_config: Any, asked: str | None) -> str | None:
    """Hides a format of ours from the host. Returns what --quantization should be for the host."""
    if _reason_for_config(hf_config, asked):
        return asked
    quantisation.hide(served_text(hf_config), asked)
    return None


def _reason_for_config(hf_config: Any, asked: str | None) -> str | None:
    text = served_text(hf_config)
    return reason_for(_architecture(text), quantisation.stored_format(text), asked)


def _architecture(hf_config: Any) -> str:
    return (hf_config.architectures or ["unnamed architecture"])[0]
