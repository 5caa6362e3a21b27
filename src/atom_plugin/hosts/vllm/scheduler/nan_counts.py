"""Lets the scheduler see NaN logits in a step with drafts, under vLLM's own sampler.

vLLM counts them for each row of logits, and then pairs those counts with the requests' ids.
"""

from collections.abc import Callable
from typing import Any

from atom_plugin.hosts.vllm import seams


def install() -> None:
    seams.START_WORKER.wrap(_start_worker)


def is_installed() -> bool:
    """Not so if only --scheduler-cls names us, and VLLM_PLUGINS leaves us out."""
    return hasattr(seams.START_WORKER.resolve(), "__wrapped__")


def _start_worker(init_device: Callable[[Any], None], wrapper: Any) -> None:
    init_device(wrapper)
    runner = wrapper.worker.model_runner
    if not getattr(runner, "speculative_config", None):
        return
    stock_sample = runner.sample

    def sample(hidden_states: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        results = stock_sample(hidden_states, input_batch, *args, **kwargs)
        output = results[0]
        if output.num_nans is not None and len(output.num_nans) > input_batch.num_reqs:
            starts = input_batch.cu_num_logits[: input_batch.num_reqs]
            output.num_nans = by_request(output.num_nans, starts, output.num_sampled)
        return results

    runner.sample = sample


def by_request(counts: Any, starts: Any, sampled: Any) -> Any:
    """Sums each request's rows that gave a token. What follows a rejected draft does not matter."""
    before = counts.new_zeros(len(counts) + 1)
    before[1:] = counts.cumsum(0)
    return before[starts + sampled] - before[starts]
