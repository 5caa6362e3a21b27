"""The ASGI apps that answer for a server that takes no more work."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

# What an operator may still need of a server that is draining.
_STILL_SERVED = ("/metrics", "/metrics/", "/abort_request", "/cancel")


def unavailable(reason: str) -> Any:
    return JSONResponse({"error": {"message": reason}}, HTTPStatus.SERVICE_UNAVAILABLE)


def while_draining(app: Any, scope: dict) -> Any:
    if scope["type"] != "http" or scope["path"].endswith(_STILL_SERVED):
        return app
    return unavailable("atom: the server is shutting down")
