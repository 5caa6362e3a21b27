"""Which models and flags go with LoRA adapters, and with pooling."""

from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts import hand_over
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.parallelism import Flags, refuse_together
from atom_plugin.models.config_file import takes_images


def check_lora(flag: str, hf_config: Any, others: Flags) -> None:
    refuse({Feature.LORA: not hand_over.is_ours(hf_config) and flag})
    refuse_together(flag, [others.speculation, others.stages, others.lockstep, others.kv_transfer])
    if hand_over.instead_of_refusing(hf_config):
        # A release let the host serve these, and the host takes more kinds of adapter than we do.
        raise AtomError(f"on a GPU, we leave this model to the host under {flag}")


def check_pooling(flag: str | bool, hf_config: Any, others: Flags) -> None:
    """`flag` asked for it, or is True if the checkpoint did."""
    is_served = hand_over.is_ours(hf_config) and not (
        hand_over.is_our_hybrid(hf_config) or takes_images(hf_config)
    )
    refuse(
        {
            Feature.POOLING: not is_served and flag,
            Feature.ENCODER: getattr(hf_config, "is_causal", None) is False,
            Feature.TOKEN_CLASSIFIER: any(
                getattr(hf_config, key, None) for key in ("classifier_from_token", "method")
            ),
        }
    )
    refuse_together(
        "pooling", [others.speculation, others.stages, others.lockstep, others.kv_transfer]
    )
