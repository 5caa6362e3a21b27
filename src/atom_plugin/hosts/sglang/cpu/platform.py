"""The CPU platform that SGLang runs on: its defaults, its threads and its KV memory.

SGLang imports this from inside its own imports, so the rest of it is imported only where needed.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from atom_plugin import machine
from atom_plugin.hosts import kv_memory, loading, report
from atom_plugin.hosts.sglang import HOST, NAME, seams
from atom_plugin.hosts.sglang.model.defaults import OurDefaults
from atom_plugin.hosts.tensor_parallel import HostTensorParallelGroup
from atom_plugin.log import logger


class AtomPlatform(OurDefaults, CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    kv_budget = 0  # bytes, once we have chosen it

    def apply_server_args_defaults(self, server_args: Any) -> None:
        super().apply_server_args_defaults(server_args)
        server_args.sleep_on_idle = True
        # SGLang's own value follows from a GPU's memory.
        server_args.chunked_prefill_size = server_args.chunked_prefill_size or 2048

    def init_backend(self) -> None:
        # SGLang compiles small functions, such as the repetition penalty, on their first use.
        torch.compiler.set_stance("force_eager")

    def post_load_model(self, model: torch.nn.Module) -> None:
        loading.set_torch_threads(model)


def install() -> None:
    from sglang.srt import platforms
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from atom_plugin.hosts.sglang.cpu import idling, steady_worker
    from atom_plugin.hosts.sglang.model.attention import AtomAttentionBackend

    report.require_ours("platform", type(platforms.current_platform), AtomPlatform)
    register_attention_backend(NAME)(AtomAttentionBackend)
    seams.KV_BUDGET.wrap(_kv_budget)
    seams.READY.wrap(_warn_if_context_is_lowered)
    seams.READY.wrap(_send_kv_without_cuda)
    steady_worker.install()
    idling.install()
    seams.BIND_THREADS.replace(_keep_to_own_cores)
    seams.START_THREADS.replace(lambda **_: None)
    # Without graphs, nothing needs a step's inputs copied to fixed addresses.
    os.environ.setdefault("SGLANG_EAGER_INPUT_NO_COPY", "1")
    AtomPlatform.hooks_installed = True


def _send_kv_without_cuda(tell_ready: Callable[[Any], Any], scheduler: Any) -> Any:
    if scheduler.disaggregation_mode.value == "prefill":
        HOST.check([seams.PINNED_INDICES])
        seams.PINNED_INDICES.replace(False)
    return tell_ready(scheduler)


def _keep_to_own_cores(**_: Any) -> None:
    from atom_plugin.hosts.sglang.startup.parallelism import place_on_machine

    machine.keep_to_share(*place_on_machine())


def _kv_budget(stock_budget: Callable[..., int], sizer: Any, *args: Any, **kwargs: Any) -> int:
    from sglang.srt.runtime_context import get_server_args

    from atom_plugin.hosts.sglang.startup.parallelism import place_on_machine

    asked, (_, processes) = get_server_args(), place_on_machine()
    if asked.mem_fraction_static is not None:
        return stock_budget(sizer, *args, **kwargs)
    # SGLang itself cuts the budget down to --max-total-tokens.
    budget = kv_memory.default_budget(processes) * (2 if asked.max_total_tokens else 1)
    # Every rank must come to the same number of tokens.
    budgets = HostTensorParallelGroup(seams.RANKS.resolve()()).all_gather(torch.tensor([[budget]]))
    AtomPlatform.kv_budget = budget = int(budgets.min())
    if not asked.max_total_tokens:
        logger.info("atom: the KV cache may take %.2f GiB", budget / 2**30)
    if sizer.mambaish_config is not None:
        return int(seams.STATE_BUDGET.resolve()(sizer, budget / 2**30) * 2**30)
    return budget


def _warn_if_context_is_lowered(tell_ready: Callable[[Any], Any], scheduler: Any) -> Any:
    """SGLang lowers it to what the cache holds. Where the operator sized that, SGLang warns."""
    from sglang.srt.runtime_context import get_server_args

    from atom_plugin.hosts.sglang.startup.parallelism import place_on_machine

    asked, runner = get_server_args(), scheduler.tp_worker.model_runner
    wanted, fits = runner.model_config.context_len, runner.max_total_num_tokens
    sized_by_us = asked.mem_fraction_static is None and asked.max_total_tokens is None
    if sized_by_us and fits < wanted and place_on_machine()[0] == 0:
        kv_memory.warn_of_shorter_context(wanted, fits, AtomPlatform.kv_budget)
    return tell_ready(scheduler)
