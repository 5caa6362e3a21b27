"""Checks where a request says that its KV lies. NIXL's connector takes that on trust."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec

from atom_plugin.hosts.request_checks import INT32_MAX, BadRequest
from atom_plugin.hosts.seams import Seam

REJECTED = Seam(
    "vllm.v1.engine.async_llm:AsyncLLM.notify_kv_transfer_request_rejected",
    "it would hand the engine the very parameters that we have refused",
    ("request_id", "kv_transfer_params"),
)

_Count = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class _RemoteKv(msgspec.Struct):
    """As a prefill server's reply has it."""

    remote_block_ids: Annotated[list[list[_Count]], msgspec.Meta(min_length=1)]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    tp_size: _Size = 1
    dcp_size: _Size = 1
    pp_size: _Size = 1
    remote_num_tokens: _Count | None = None
    remote_block_size: _Count | None = None
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: _Count = 0


def check(config: Any, params: Any) -> None:
    """`config` is a VllmConfig, and `params` a request's kv_transfer_params."""
    connector = getattr(config.kv_transfer_config, "kv_connector", None)
    if connector not in ("NixlConnector", "NixlPullConnector") or params is None:
        return
    try:
        given = msgspec.convert(params, dict[str, Any])
        if given.get("do_remote_prefill") or given.get("remote_block_ids"):
            msgspec.convert(given, _RemoteKv)
    except msgspec.ValidationError as error:
        problem = f"must be as the prefill server gave them: {error}"
        raise BadRequest("kv_transfer_params", problem) from None


async def notify_if_well_formed(
    notify: Callable[..., Awaitable[None]], engine: Any, request_id: str, params: Any, **more: Any
) -> None:
    with contextlib.suppress(BadRequest):
        check(engine.vllm_config, params)
        await notify(engine, request_id, params, **more)
