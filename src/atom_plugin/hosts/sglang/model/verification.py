"""The last step of start-up: is what SGLang has built really ours?"""

from collections.abc import Callable
from typing import Any

from atom_plugin.hosts import loading, stopping
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.hosts.sglang.model.attention import AtomAttentionBackend
from atom_plugin.hosts.sglang.model.sampler import AtomSampler
from atom_plugin.hosts.sglang.scheduler import AtomScheduler


def install() -> None:
    seams.READY.wrap(_verify_and_announce)


@stopping.exit_on_refusal()
def _verify_and_announce(tell_ready: Callable[[Any], Any], scheduler: Any) -> Any:
    runner = scheduler.tp_worker.model_runner
    parts: dict[str, tuple[type, type]] = {
        "scheduler": (type(scheduler), AtomScheduler),
        "attention": (type(runner.attn_backend), AtomAttentionBackend),
        "sampler": (type(runner.sampler), AtomSampler),
    }
    tp_group = seams.RANKS.resolve()()
    loading.verify_and_announce(HOST, runner.model, runner.model_config, tp_group, parts)
    return tell_ready(scheduler)
