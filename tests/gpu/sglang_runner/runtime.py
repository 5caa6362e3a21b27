"""Stands in for the runtime under torch.cuda. It does all work at once, and records its graphs."""

import contextlib
import functools
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.gpu.graphs import placement, torch_graphs

_for_good = contextlib.ExitStack()


def _nothing(*_, **__):
    pass


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self):
        return True


class _Stream(contextlib.nullcontext):
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, *_, **__):
        super().__init__(self)
        self.cuda_stream = id(self)

    def record_event(self, event=None):
        return event or _Event()


def install(card):
    current = _Stream()
    answers = {
        "Event": _Event,
        **dict.fromkeys(("Stream", "StreamContext", "stream"), _Stream),
        "current_stream": lambda *_: current,
        "graph_pool_handle": lambda: (0, 0),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), _nothing),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    torch.cuda.get_device_properties(0).is_integrated = False
    torch.Tensor.record_stream = _nothing
    target = GPUTarget("hip", card.arch, card.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    for name in ("init_process_group", "new_group"):
        setattr(torch.distributed, name, _over_gloo(getattr(torch.distributed, name)))
    torch_graphs.install()
    _for_good.enter_context(placement.enforced())


def _over_gloo(make_group):
    @functools.wraps(make_group)
    def make_gloo_group(*args, backend=None, pg_options=None, device_id=None, **kwargs):
        return make_group(*args, backend="gloo", **kwargs)

    return make_gloo_group
