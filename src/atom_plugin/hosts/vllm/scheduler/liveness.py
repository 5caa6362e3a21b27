"""The API server's watch over its engines: stalls, death and the ledger's counters.

It asks each engine for its status over vLLM's own channel, which an engine answers between steps.
So it also works for engines on other nodes, and with several API servers.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil
from vllm.v1.engine.core import EngineCore, EngineShutdownState
from vllm.v1.engine.exceptions import EngineDeadError

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts.unavailable import while_draining
from atom_plugin.log import logger
from atom_plugin.scheduling.counters import CounterExporter, Counters
from atom_plugin.scheduling.liveness import (
    LINGER_SECONDS,
    POLL_SECONDS,
    StallDetector,
    exit_with_descendants,
    has_ended,
    kill_all,
    process_trees,
    titled,
)
from atom_plugin.settings import Settings


@dataclass
class EngineStatus:
    steps_landed: int = 0
    has_work: bool = False
    paused: bool = False
    counters: Counters = field(default_factory=Counters)


def answer_status_calls() -> None:
    """In the engine process. vLLM serves a utility call with the engine's method of that name."""
    asked: list[float] = []  # when, the last time

    def status(core: Any) -> Any:
        if not asked and core.addresses.inputs[0].startswith("tcp:"):
            threading.Thread(target=_exit_once_unasked, args=(core, asked), daemon=True).start()
        asked[:] = [time.monotonic()]
        return msgspec.to_builtins(core.scheduler.status())

    EngineCore.atom_status = status


def _exit_once_unasked(core: Any, asked: list[float]) -> None:
    """Nothing else tells a replica on another node that its API server has gone."""
    timeout = Settings.from_env().stall_timeout
    while core.shutdown_state is EngineShutdownState.RUNNING:
        time.sleep(POLL_SECONDS)
        # A step may put an answer off for as long as the timeout.
        if time.monotonic() - asked[0] > 2 * timeout:
            logger.error("atom: the API server has ended or is silent (ATOM_STALL_TIMEOUT)")
            exit_with_descendants()


def watch_beside(stock_watchdog: Callable, server: Any, engine: Any) -> Coroutine[Any, Any, None]:
    """In the API server: vLLM's own watchdog, with ours beside it."""
    if activation.mode() == "off" and activation.has_stepped_back():
        return stock_watchdog(server, engine)
    return _Watch(server, engine).run(stock_watchdog(server, engine))


class _Watch:
    def __init__(self, server: Any, engine: Any) -> None:
        self._engine, self._client = engine, engine.engine_core
        self._timeout = Settings.from_env().stall_timeout
        self._exporter, self._loop = CounterExporter(), asyncio.get_running_loop()
        launched = getattr(self._client.resources.engine_manager, "processes", [])
        self._siblings: list[psutil.Process] = []  # the engines, if one parent started us and them
        if self._client.client_count > 1 and (parent := psutil.Process().parent()):
            launched = self._siblings = titled(parent.children(), "EngineCore")
        self._processes = process_trees(process.pid for process in launched)
        self._stop_requested = False
        self._stop_engine, engine.shutdown = engine.shutdown, self._on_engine_shutdown
        self._stop_server, server.shutdown = server.shutdown, self._on_server_shutdown
        self._app, server.config.loaded_app = server.config.loaded_app, self._serve

    async def _serve(self, scope: dict, receive: Any, send: Any) -> None:
        """While it drains, vLLM would look healthy and answer each new request with 500."""
        app = while_draining(self._app, scope) if self._stop_requested else self._app
        await app(scope, receive, send)

    async def run(self, stock_watchdog: Coroutine[Any, Any, None]) -> None:
        watches = [self._watch(*each) for each in enumerate(self._client.core_engines)]
        await asyncio.gather(stock_watchdog, *watches)

    async def _watch(self, index: int, identity: bytes) -> None:
        detector, status = StallDetector(self._timeout), EngineStatus()
        reply = None
        while not (self._engine.errored or self._stop_requested):
            reply = reply or asyncio.ensure_future(self._ask(identity))
            await asyncio.sleep(POLL_SECONDS)
            if reply.done() and (answer := reply.result()):
                status, has_work = answer, answer.has_work
                # Prometheus adds up the API servers, so only one of them may count.
                if self._client.client_index == 0:
                    self._exporter.publish(status.counters, index)
            else:
                has_work = self._engine.output_processor.has_unfinished_requests()
            if reply.done():
                reply = None
            has_work = has_work and not status.paused
            if detector.stalled(time.monotonic(), has_work, status.steps_landed):
                self._give_up(
                    f"the engine has had work and made no progress for {self._timeout:g} s"
                    " (ATOM_STALL_TIMEOUT)"
                )
            self._notice_death()

    async def _ask(self, identity: bytes) -> EngineStatus | None:
        try:
            answer = await self._client._call_utility_async("atom_status", engine=identity)
        except Exception as error:  # vLLM raises a bare one. No answer counts towards a stall.
            logger.debug("atom: no status from the engine: %s", error)
            return None
        return msgspec.convert(answer, EngineStatus)

    def _notice_death(self) -> None:
        """vLLM tells only their parent, which then stops us as if it had been asked to."""
        is_serving = not (self._engine.errored or self._stop_requested)
        if is_serving and any(map(has_ended, self._siblings)):
            self._give_up("an engine has died")

    def _give_up(self, cause: str) -> None:
        logger.error("atom: %s", cause)
        # This is vLLM's own path for a dead engine: /health fails, and so does every request.
        self._client.resources.engine_dead = True
        self._loop.call_soon_threadsafe(self._client.outputs_queue.put_nowait, EngineDeadError())
        kill_all(self._processes)

    def _on_engine_shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._notice_death()
        if self._siblings and self._engine.errored:
            time.sleep(POLL_SECONDS)  # in another thread, while the clients are told
        self._stop_requested |= not self._engine.errored
        self._stop_engine(*args, **kwargs)

    async def _on_server_shutdown(self, *args: Any, **kwargs: Any) -> None:
        """vLLM would close the port at once and exit with status 0."""
        engine_lost = self._engine.errored and not self._stop_requested
        if engine_lost:
            await asyncio.sleep(LINGER_SECONDS)
            kill_all(self._processes)
        await self._stop_server(*args, **kwargs)
        if engine_lost:
            raise AtomError("the server has stopped because its engine died or stalled")
