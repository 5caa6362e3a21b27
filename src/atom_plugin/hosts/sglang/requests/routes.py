"""Has SGLang's HTTP routes answer a bad request with a 400 that names the field."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import pydantic
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.plugins.hook_registry import HookRegistry

from atom_plugin.hosts.error_replies import ErrorReplies
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST

_SERVER = "sglang.srt.entrypoints.http_server"
_CONTRACT = Seam(
    f"{_SERVER}:generate_contract_error", "its refusals do not name the field", ("body",)
)
_FROM_VERTEX = Seam(
    f"{_SERVER}:generate_request",
    "the Vertex route calls it with fields whose types nothing has checked",
    ("obj",),
)


def install() -> None:
    HookRegistry.register("sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__", _wrap)


def _wrap(*_: Any, **__: Any) -> None:
    server = sys.modules.get(_SERVER)  # The offline engine has none.
    if server is None or server.app.middleware_stack is not None:
        return
    HOST.check([_CONTRACT, _FROM_VERTEX])
    _CONTRACT.wrap(_name_field)
    _FROM_VERTEX.wrap(_with_types_checked)
    ollama, vertex = "/api/", os.environ.get("AIP_PREDICT_ROUTE", "/vertex_generate")
    server.app.add_middleware(
        ErrorReplies, refusals=(ValueError, TypeError), bare_routes=(ollama, vertex)
    )


def _name_field(find_error: Callable[[Any], str | None], body: Any) -> str | None:
    """The field at fault is the one that gives the same error by itself."""
    error = find_error(body)
    if error is None or not isinstance(body, dict):
        return error
    for field, value in body.items():
        keys = value if isinstance(value, dict) else ()
        parts = {f"{field}.{key}": {key: value[key]} for key in keys}
        for name, part in {**parts, field: value}.items():
            if find_error({field: part}) == error:
                return f"{name}: {error}"
    return error


def _with_types_checked(generate: Callable[..., Any], request: Any, *args: Any) -> Any:
    return generate(_adapter().validate_python(vars(request)), *args)


@functools.cache
def _adapter() -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(GenerateReqInput)
