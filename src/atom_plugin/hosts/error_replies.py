"""Names the field at fault, where a host's HTTP server fails on a request without saying why.

It looks only at requests that have already failed, so it refuses nothing that a host would serve.
"""

import json
import re
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from atom_plugin.hosts.request_checks import BadRequest, check_encodable

_UNEXPLAINED = (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)


class ErrorReplies:
    """ASGI middleware.

    `refusals` are the exceptions with which the host refuses a request. It lets them escape from
    some streams, and from the routes under `bare_routes`.
    """

    def __init__(
        self, app: Any, refusals: tuple[type[Exception], ...], bare_routes: tuple[str, ...] = ()
    ) -> None:
        self._app, self._refusals, self._bare_routes = app, refusals, bare_routes

    async def __call__(self, scope: dict, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        bare = scope["path"].startswith(self._bare_routes)
        exchange = _Exchange(receive, send, holds_every_start=bare)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            body = exchange.request()
            fault: BaseException | None = _unencodable(body) or _fails_validation(scope, body)
            if fault is None and (bare or exchange.streaming):
                # Starlette wraps one that it would have answered, had the reply not begun.
                causes = (error, error.__cause__)
                fault = next((each for each in causes if isinstance(each, self._refusals)), None)
            if fault is None or (exchange.replied and not exchange.streaming):
                raise
            if exchange.streaming:
                event = b"event: error\ndata: " + _refusal(fault).body + b"\n\n"
                await send({"type": "http.response.body", "body": event})
            else:
                await _refusal(fault)(scope, receive, send)
            return
        if not exchange.held:
            return
        body, reply = exchange.request(), exchange.reply()
        fault = _unencodable(body) or (_not_finite(body) if b"JSON" in reply else None)
        if fault and not _explains(reply, fault.field):
            await _refusal(fault)(scope, receive, send)
        else:
            await exchange.release()


class _Exchange:
    """Keeps a request's body, and holds back a reply that may have to be replaced."""

    def __init__(self, receive: Any, send: Any, holds_every_start: bool) -> None:
        self._receive, self._send = receive, send
        self._holds_every_start = holds_every_start  # since a stream may be refused once begun
        self._chunks: list[bytes] = []
        self.held: list[dict] = []
        self.replied = False
        self.streaming = False  # Server-sent events have begun, and not ended.

    async def receive(self) -> dict:
        message: dict = await self._receive()
        self._chunks.append(message.get("body", b""))
        return message

    async def send(self, message: dict) -> None:
        if self.replied:
            self.streaming = self.streaming and message.get("more_body", False)
            await self._send(message)
            return
        self.held.append(message)
        waits = self._holds_every_start and len(self.held) == 1
        if self.held[0]["status"] not in _UNEXPLAINED and not waits:
            await self.release()

    async def release(self) -> None:
        self.replied = True
        kind = Headers(raw=self.held[0].get("headers", [])).get("content-type", "")
        self.streaming = kind.startswith("text/event-stream")
        while self.held:
            await self._send(self.held.pop(0))

    def request(self) -> dict:
        try:
            body = json.loads(b"".join(self._chunks))
        except (ValueError, RecursionError):
            return {}
        return body if isinstance(body, dict) else {}

    def reply(self) -> bytes:
        return b"".join(message.get("body", b"") for message in self.held)


def _explains(reply: bytes, field: str) -> bool:
    return b"atom: " in reply or bool(re.search(rb"\b%b\b" % re.escape(field.encode()), reply))


def _unencodable(body: dict) -> BadRequest | None:
    try:
        check_encodable(body)
    except BadRequest as fault:
        return fault
    return None


def _not_finite(body: dict, prefix: str = "") -> BadRequest | None:
    for field, value in body.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            if isinstance(value, dict):
                return _not_finite(value, f"{prefix}{field}.")
            return BadRequest(prefix + field, "holds NaN or an infinity, which JSON does not allow")
    return None


def _fails_validation(scope: dict, body: dict) -> BadRequest | None:
    """A host's validator may assume a field's type, and crash. Without that field it does not."""
    schema: Any = getattr(scope.get("route"), "body_field", None)

    def crash(fields: dict) -> Exception | None:
        try:
            schema.validate(json.loads(json.dumps(fields)))  # a copy, which validators may change
        except Exception as error:  # Whatever the validator raises is the answer.
            return error
        return None

    if schema is None or (error := crash(body)) is None:
        return None
    declared = getattr(schema.field_info.annotation, "model_fields", ())
    for field in (name for name in body if name in declared):
        if crash({name: value for name, value in body.items() if name != field}) is None:
            return BadRequest(field, f"does not have the form that this route takes ({error})")
    return None


def _refusal(fault: BaseException) -> JSONResponse:
    status = HTTPStatus.BAD_REQUEST
    field = fault.field if isinstance(fault, BadRequest) else None
    error = {"message": str(fault), "type": "BadRequestError", "param": field, "code": status}
    return JSONResponse({"error": error}, status)
