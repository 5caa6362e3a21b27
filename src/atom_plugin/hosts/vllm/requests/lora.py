"""Gives each version of an adapter its own id and cached prefixes, and a bad one status 400."""

import itertools
import sys
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts.request_checks import BadRequest
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST, seams

_HASH = Seam(
    "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys",
    "two versions of an adapter may have one name and one path",
    ("request",),
)
_ADD = Seam(
    "vllm.v1.engine.async_llm:AsyncLLM.add_lora",
    "a new version gets its id there, and the ranks' refusal is raised",
    ("lora_request",),
)
_MODELS = "vllm.entrypoints.openai.models.serving:OpenAIServingModels"
_LOAD = Seam(f"{_MODELS}.load_lora_adapter", "it takes the blame for a bad adapter")
_LOAD_AT_START = Seam(f"{_MODELS}.init_static_loras", "it would end start-up with a traceback")
_new_ids = itertools.count(2**30)  # clear of those that vLLM counts out
_OURS = "atom: "


def install() -> None:
    HOST.check([_HASH, _ADD])
    _HASH.wrap(_with_version)
    _ADD.wrap(_add)
    if seams.SERVE_MODULE in sys.modules:
        HOST.check([_LOAD, _LOAD_AT_START])
        _LOAD.wrap(_blame_the_request)
        _LOAD_AT_START.wrap(_refuse_start_up)


def check(request: Any) -> None:
    """`request` is the LoRARequest of a prompt, if it has one."""
    if request and request.load_inplace and activation.mode() == "full":
        raise BadRequest("load_inplace", "would mix two versions: use a new lora_int_id")


def _with_version(keys: Callable[[Any], list], request: Any) -> list:
    adapter = request.lora_request
    return [*keys(request), adapter.lora_int_id] if adapter else []


async def _add(add: Callable[..., Awaitable[bool]], engine: Any, lora_request: Any) -> bool:
    if activation.mode() != "full" or not engine.vllm_config.lora_config:
        return await add(engine, lora_request)
    if lora_request.load_inplace:  # Requests that are under way keep the version they began with.
        lora_request.lora_int_id, lora_request.load_inplace = next(_new_ids), False
    key = lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path
    if refusal := next(filter(None, await engine.collective_rpc("load_adapter", args=key)), None):
        raise AtomError(refusal)
    return True


async def _blame_the_request(load: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
    reply = await load(*args, **kwargs)
    if (error := getattr(reply, "error", None)) and error.message.startswith(_OURS):
        error.code, error.type = HTTPStatus.BAD_REQUEST.value, "BadRequestError"
    return reply


async def _refuse_start_up(load: Callable[[Any], Awaitable[None]], models: Any) -> None:
    try:
        await load(models)
    except ValueError as error:
        if str(error).startswith(_OURS):
            raise AtomError(str(error).removeprefix(_OURS)) from None
        raise
