"""The last step of start-up: is what SGLang has built really ours?"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel

from atom_plugin.hosts import loading, stopping
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.hosts.sglang.model.attention import AtomAttentionBackend
from atom_plugin.hosts.sglang.model.sampler import AtomSampler
from atom_plugin.hosts.sglang.scheduler import AtomScheduler
from atom_plugin.hosts.sglang.startup import parallelism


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
    sizes = parallelism.parallelism_of(get_parallel(), runner.model_config.hf_config)
    index, _ = parallelism.place_on_machine()
    loading.verify_and_announce(HOST, runner.model, runner.model_config, parts, sizes, index)
    return tell_ready(scheduler)
