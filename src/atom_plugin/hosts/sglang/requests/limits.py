"""Refuses the requests and control calls that our model, attention and sampler cannot serve."""

from collections.abc import Callable
from typing import Any

from fastapi import HTTPException
from sglang.srt.managers.io_struct import GenerateReqInput

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature
from atom_plugin.hosts.sglang import HOST, seams

# The front end's calls, which would otherwise fail inside the scheduler and end it.
_CALLS = {
    Feature.WEIGHT_UPDATES: [
        *(f"update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "ipc")),
        "begin_weight_update",
        "init_weights_update_group",
        "get_weights_by_name",
        "check_weights",
        "init_weights_send_group_for_remote_instance",
    ],
    Feature.SLEEP: ["release_memory_occupation", "resume_memory_occupation"],
}
if not seams.BEFORE_1_0:
    _CALLS[Feature.SLEEP] += ["checkpoint_prepare"]

_REQUEST_FIELDS = {
    "input_embeds": Feature.PROMPT_EMBEDDINGS,
    "positional_embed_overrides": Feature.PROMPT_EMBEDDINGS,
    "return_sampling_mask": Feature.SAMPLING_MASKS,
}


def install() -> None:
    HOST.check(seams.control_call(name) for names in _CALLS.values() for name in names)
    seams.wrap_unless_handed_over(seams.VALIDATE_REQUEST, _check_request)
    for feature, names in _CALLS.items():
        for name in names:
            seams.wrap_unless_handed_over(seams.control_call(name), _refusing(feature))


def _check_request(
    validate: Callable[..., None], manager: Any, request: Any, input_ids: Any, **kwargs: Any
) -> None:
    """SGLang answers a ValueError from here with status 400."""
    if isinstance(request, GenerateReqInput) and not manager.model_config.is_generation:
        raise ValueError("this server embeds or classifies, and does not generate text")
    for field, feature in _REQUEST_FIELDS.items():
        if getattr(request, field, None) not in (None, False):
            raise ValueError(_message(feature, field))
    validate(manager, request, input_ids, **kwargs)


def _refusing(feature: Feature) -> Callable[..., Any]:
    async def call(*_: Any, **__: Any) -> None:
        raise HTTPException(400, _message(feature, "this call"))

    return call


def _message(feature: Feature, what: str) -> str:
    return str(AtomError(f"not supported through the plugin: {feature.value} (drop {what})"))
