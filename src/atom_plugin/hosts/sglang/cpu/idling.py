"""Keeps SGLang's loops from spinning, on cores that the model needs."""

import time
from collections.abc import Callable
from typing import Any

from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import HOST
from atom_plugin.hosts.sglang.seams import BEFORE_1_0

_MANAGERS = "sglang.srt.managers"
_DISPATCH = Seam(
    f"{_MANAGERS}.data_parallel_controller:DataParallelController.event_loop",
    "it polls for requests without a pause",
)
_SLEEP = Seam(
    f"{_MANAGERS}.scheduler:Scheduler.maybe_sleep_on_idle",
    "a replica that sleeps for a second holds up those in step with it",
)
_IDLE = Seam(f"{_MANAGERS}.scheduler:Scheduler.on_idle", "it spins while KV is being transferred")
SEAMS = (
    _DISPATCH,
    _SLEEP,
    _IDLE,
    *fields(
        f"{_MANAGERS}.data_parallel_controller:DataParallelController",
        "soft_watchdog recv_from_tokenizer",
        _DISPATCH.reason,
    ),
)
_NAP_SECONDS = 0.005


def install() -> None:
    HOST.check(SEAMS)
    if BEFORE_1_0:
        _DISPATCH.wrap(_dispatch)
    _SLEEP.wrap(_sleep)
    _IDLE.wrap(_on_idle)


def _dispatch(event_loop: Callable[[Any], None], controller: Any) -> None:
    feed = controller.soft_watchdog.feed  # which the loop calls before each poll

    def wait_and_feed() -> None:
        controller.recv_from_tokenizer.poll(timeout=1000)
        feed()

    controller.soft_watchdog.feed = wait_and_feed
    event_loop(controller)


def _sleep(stock_sleep: Callable[[Any], None], scheduler: Any) -> None:
    if scheduler.require_mlp_sync:
        time.sleep(_NAP_SECONDS)
    else:
        stock_sleep(scheduler)


def _on_idle(stock_step: Callable[[Any], None], scheduler: Any) -> None:
    stock_step(scheduler)
    if scheduler.disaggregation_mode.value != "null" and not scheduler.is_fully_idle():
        time.sleep(_NAP_SECONDS)
