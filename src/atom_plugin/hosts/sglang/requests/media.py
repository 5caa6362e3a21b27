"""Refuses media that the model cannot take. SGLang would drop them, and answer the text."""

from collections.abc import Awaitable, Callable
from typing import Any

from PIL.Image import DecompressionBombError

from atom_plugin.hosts.request_checks import BadRequest
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.models.config_file import takes_images

_TOKENIZE = Seam(
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._tokenize_one_request",
    "a request's media are read there",
    ("obj",),
)
_HAS_DATA = Seam("sglang.srt.managers.io_struct:has_valid_data", "it tells media from placeholders")


def install() -> None:
    HOST.check([_TOKENIZE, _HAS_DATA])
    seams.wrap_unless_handed_over(_TOKENIZE, _check_media)


async def _check_media(tokenize: Callable[..., Awaitable[Any]], manager: Any, request: Any) -> Any:
    config = manager.model_config.hf_config
    has_tower = takes_images(config)
    served = {"image": has_tower, "video": has_tower and "Qwen" in config.architectures[0]}
    for modality in ("image", "video", "audio"):
        data = getattr(request, f"{modality}_data", None)
        if data and not served.get(modality) and _HAS_DATA.resolve()(data):
            raise BadRequest(f"{modality}_data", f"was sent, but this server takes no {modality}")
    try:
        return await tokenize(manager, request)
    except RuntimeError as error:  # for which SGLang 0.5 takes the blame itself
        cause = (error.__context__ or error).__cause__
        if isinstance(cause, DecompressionBombError):
            raise BadRequest("image_data", f"is too large: {cause}") from None
        raise
