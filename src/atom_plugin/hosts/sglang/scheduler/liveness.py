"""The HTTP server's watch over its engine, and the pulse that the engine sends it.

The pulse is an empty batch of output. It takes the path that tokens take, so a frozen detokenizer
is noticed as well as a frozen scheduler.
"""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import psutil
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_observability, get_parallel

from atom_plugin import activation
from atom_plugin.hosts.nodes import NodeWatch
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.unavailable import unavailable, while_draining
from atom_plugin.log import logger
from atom_plugin.scheduling.counters import CounterExporter, Counters
from atom_plugin.scheduling.liveness import (
    LINGER_SECONDS,
    POLL_SECONDS,
    StallDetector,
    exit_with_descendants,
    has_ended,
    titled,
)
from atom_plugin.settings import Settings

_MANAGER = "sglang.srt.managers.tokenizer_manager"
_STOCK_WATCHDOG_SECONDS = 300

_PAYLOAD = Seam(
    "sglang.srt.managers.scheduler_components.output_streamer"
    ":_GenerationStreamAccumulator.to_payload",
    "a pulse must say which replica has sent it",
)
_START_RANKS = Seam(
    "sglang.srt.entrypoints.engine:Engine._launch_scheduler_processes",
    "a node starts to watch the others there",
)
SEAMS = (
    _PAYLOAD,
    _START_RANKS,
    Seam(
        "sglang.srt.managers.scheduler_components.output_streamer"
        ":SchedulerOutputStreamer._stream_output_generation",
        "it sends the engine's pulse",
        ("reqs", "return_logprob", "skip_req", "is_idle_batch"),
    ),
    Seam(f"{_MANAGER}:TokenizerManager._handle_batch_output", "the engine's pulse arrives there"),
    Seam(
        f"{_MANAGER}:TokenizerManager._handle_abort_req",
        "it hands an error to a waiting client",
        ("recv_obj",),
    ),
    Seam(
        f"{_MANAGER}:SignalHandler.running_phase_sigquit_handler",
        "it would end the server before its clients had heard why",
    ),
    *fields(f"{_MANAGER}:TokenizerManager", "signal_handler_class", "our handler replaces it"),
    *fields(f"{_MANAGER}:TokenizerManager", "gracefully_exit", "a server that drains answers 503"),
    *fields(
        "sglang.srt.utils.watchdog:WatchdogRaw",
        "watchdog_timeout",
        "it must not end a step before we call that a stall",
    ),
)


def install() -> None:
    # SGLang's /health would generate a token, and give up on a prefill chunk that takes 20 s.
    os.environ.setdefault("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "0")
    HookRegistry.register(f"{_MANAGER}.TokenizerManager.__init__", _watch_http_server)
    _PAYLOAD.wrap(_name_the_replica)
    _START_RANKS.wrap(_watch_other_nodes)


def _name_the_replica(to_payload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    payload = to_payload(*args, **kwargs)
    if payload is not None and not payload.rids:
        payload.dp_ranks = [get_parallel().dp_rank]
    return payload


def _watch_other_nodes(start_ranks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    started, parallel = start_ranks(*args, **kwargs), get_parallel()
    if activation.mode() != "off" and parallel.nnodes > 1 and parallel.dist_init_addr:
        host, _, port = parallel.dist_init_addr.rpartition(":")
        node, nodes = parallel.node_rank, range(parallel.nnodes)
        NodeWatch(host.strip("[]"), int(port), node, nodes, exits=node > 0).start()
    return started


class Pulse:
    """In the scheduler process, which SGLang's /metrics reads through Prometheus' shared files."""

    def __init__(self, scheduler: Any, counters: Counters) -> None:
        self._streamer, self._counters = scheduler.output_streamer, counters
        self._timeout = Settings.from_env().stall_timeout
        self._sent = time.monotonic()
        is_replicas_first = get_parallel().attn_tp_rank == get_parallel().pp_rank == 0
        exports = get_observability().enable_metrics and is_replicas_first
        self._exporter = CounterExporter() if exports else None
        # At its default, SGLang's own watchdog would end a long step before we call it a stall.
        if scheduler.watchdog.watchdog_timeout == _STOCK_WATCHDOG_SECONDS:
            scheduler.watchdog.watchdog_timeout = max(_STOCK_WATCHDOG_SECONDS, self._timeout)

    def step_landed(self) -> None:
        self._send_after(min(POLL_SECONDS, self._timeout / 10))

    def idle(self) -> None:
        """Shows that whatever the front end still waits for is not held up by the engine."""
        self._send_after(self._timeout / 4)

    def publish_counters(self) -> None:
        if self._exporter:
            self._exporter.publish(self._counters)

    def _send_after(self, seconds: float) -> None:
        now = time.monotonic()
        if now - self._sent >= seconds:
            self._sent = now
            self._streamer._stream_output_generation([], False, is_idle_batch=True)


def _watch_http_server(_result: None, manager: Any, *_args: Any, **_kwargs: Any) -> None:
    # The offline engine has no HTTP server, and its process is the caller's to end.
    http_server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if activation.mode() != "off" and http_server and http_server.app.middleware_stack is None:
        http_server.app.add_middleware(_Watch, manager=manager)


class _Watch:
    """ASGI middleware, so that it starts with the server and can answer 503 for all of it."""

    def __init__(self, app: Any, manager: Any) -> None:
        self._app, self._manager = app, manager
        self._timeout = Settings.from_env().stall_timeout
        self._outputs: Counter[int] = Counter()  # by replica
        self._lost: str | None = None  # why there is no engine any more
        self._task: asyncio.Task | None = None
        self._handle_output = manager._handle_batch_output
        manager._handle_batch_output = self._count_output
        stock_handler = manager.signal_handler_class

        def signal_handler(manager: Any) -> Any:
            handler = stock_handler(manager)
            handler.running_phase_sigquit_handler = self._on_engine_death
            return handler

        manager.signal_handler_class = signal_handler

    async def __call__(self, scope: dict, receive: Any, send: Any) -> None:
        self._task = self._task or asyncio.create_task(self._run())
        app = self._app
        if scope["type"] == "http" and self._lost:
            app = unavailable(self._lost)
        elif self._manager.gracefully_exit:  # SGLang would take new work for as long as any came.
            app = while_draining(app, scope)
        await app(scope, receive, send)

    def _count_output(self, output: Any) -> Any:
        replica, *_ = getattr(output, "dp_ranks", None) or [0]
        self._outputs[replica or 0] += 1
        return self._handle_output(output)

    def _on_engine_death(self) -> None:
        self._lost = self._lost or "atom: the engine has died"

    async def _run(self) -> None:
        """A replica without work sends pulses too, so each must be heard while any has work."""
        manager = self._manager
        detectors = [StallDetector(self._timeout) for _ in range(get_parallel().num_dp_ranks)]
        # SGLang watches only its own children, and the replicas are their controller's.
        schedulers = titled(psutil.Process().children(recursive=True), "sglang::scheduler")
        while not self._lost:
            if not manager.gracefully_exit and any(map(has_ended, schedulers)):
                self._on_engine_death()
                break
            has_work, now = bool(manager.rid_to_state) and not manager.is_pause, time.monotonic()
            if any(
                detector.stalled(now, has_work, self._outputs[replica])
                for replica, detector in enumerate(detectors)
            ):
                self._lost = (
                    f"atom: the engine has had work and made no progress for {self._timeout:g} s"
                    " (ATOM_STALL_TIMEOUT)"
                )
                break
            await asyncio.sleep(POLL_SECONDS)
        logger.error("%s", self._lost)
        try:
            await self._wind_down()
        except Exception:
            logger.exception("atom: waiting clients may not have been told")
        exit_with_descendants()

    async def _wind_down(self) -> None:
        manager = self._manager
        if manager._subprocess_watchdog is not None:
            manager._subprocess_watchdog.stop()
        if manager.crash_dump_folder:
            manager.dump_requests_before_crash()
        status = HTTPStatus.SERVICE_UNAVAILABLE
        reason = {"type": "abort", "status_code": status, "message": self._lost}
        deadline = time.monotonic() + LINGER_SECONDS
        while time.monotonic() < deadline:  # A request that was being read may join late.
            for rid in list(manager.rid_to_state):
                manager._handle_abort_req(AbortReq(rid=rid, finished_reason=reason))
            await asyncio.sleep(POLL_SECONDS)
