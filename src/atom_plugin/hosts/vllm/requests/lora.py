"""Gives each version of an adapter its own id and cached prefixes, and refuses a bad one."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterator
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
_ADD_OFFLINE = Seam(
    "vllm.v1.engine.llm_engine:LLMEngine.add_lora",
    "the ranks' refusal is raised there",
    ("lora_request",),
)
_REQUEST, _REQUEST_OFFLINE = (
    Seam(
        f"vllm.v1.engine.{engine}.add_request",
        "a program may name an adapter there that it has not loaded",
        ("request_id", "prompt", "params", "arrival_time", "lora_request"),
    )
    for engine in ("async_llm:AsyncLLM", "llm_engine:LLMEngine")
)
_MODELS = "vllm.entrypoints.openai.models.serving:OpenAIServingModels"
_LOAD = Seam(f"{_MODELS}.load_lora_adapter", "it takes the blame for a bad adapter")
_LOAD_AT_START = Seam(f"{_MODELS}.init_static_loras", "it would end start-up with a traceback")
_new_ids = itertools.count(2**30)  # clear of those that vLLM counts out
_OURS = "atom: "
# An `AdapterKey`'s fields. Importing that would bring the adapters' code into the API server.
_Key = tuple[int, str, str]
_accepted: weakref.WeakKeyDictionary[Any, set[_Key]] = weakref.WeakKeyDictionary()


def install() -> None:
    HOST.check([_HASH, _ADD, _ADD_OFFLINE, _REQUEST, _REQUEST_OFFLINE])
    _HASH.wrap(_with_version)
    _ADD.wrap(_add)
    _ADD_OFFLINE.wrap(_add_offline)
    _REQUEST.wrap(_load_first)
    _REQUEST_OFFLINE.wrap(_load_first_offline)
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
    if not _we_load_adapters(engine):
        return await add(engine, lora_request)
    if lora_request.load_inplace:  # Requests that are under way keep the version they began with.
        lora_request.lora_int_id, lora_request.load_inplace = next(_new_ids), False
    key = _key(lora_request)
    _accept(engine, key, await engine.collective_rpc("load_adapter", args=key))
    return True


def _add_offline(add: Callable[..., bool], engine: Any, lora_request: Any) -> bool:
    if _we_load_adapters(engine):
        key = _key(lora_request)
        _accept(engine, key, engine.collective_rpc("load_adapter", args=key))
    return add(engine, lora_request)  # which also refuses an id that is taken


async def _load_first(
    add_request: Callable[..., Awaitable[Any]], engine: Any, *args: Any, **kwargs: Any
) -> Any:
    if adapter := _new_adapter(engine, args, kwargs):
        with _as_bad_request():
            await engine.add_lora(adapter)
    return await add_request(engine, *args, **kwargs)


def _load_first_offline(
    add_request: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any
) -> Any:
    if adapter := _new_adapter(engine, args, kwargs):
        with _as_bad_request():
            engine.add_lora(adapter)
    return add_request(engine, *args, **kwargs)


def _key(adapter: Any) -> _Key:
    return adapter.lora_int_id, adapter.lora_name, adapter.lora_path


def _we_load_adapters(engine: Any) -> bool:
    return activation.mode() == "full" and bool(engine.vllm_config.lora_config)


def _new_adapter(engine: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The one that these arguments of `add_request` name, if no rank has read it yet."""
    named = dict(zip(_REQUEST.parameters, args, strict=False)) | kwargs
    adapter = named.get("lora_request")
    if not adapter or adapter.load_inplace or not _we_load_adapters(engine):
        return None
    return None if _key(adapter) in _accepted.get(engine, ()) else adapter


def _accept(engine: Any, key: _Key, refusals: list[str]) -> None:
    if refusal := next(filter(None, refusals), None):
        raise AtomError(refusal)
    _accepted.setdefault(engine, set()).add(key)


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    from vllm.exceptions import VLLMValidationError

    try:
        yield
    except AtomError as refusal:
        raise VLLMValidationError(str(refusal), parameter="lora_request") from None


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
