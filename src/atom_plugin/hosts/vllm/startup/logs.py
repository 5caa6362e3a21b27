"""Hides the lines of vLLM's log that are untrue with the plugin."""

import logging

from atom_plugin import activation
from atom_plugin.hosts.vllm import SCHEDULER

# By logger.
_UNTRUE_OF_OUR_MODELS = {
    "vllm.config.vllm": "Inductor compilation was disabled by user settings",  # by us
    "vllm.v1.worker.cpu_worker": "LD_PRELOAD",  # We have no use for what it asks for.
    # It times a stream that our models never start.
    "vllm.model_executor.model_loader.default_loader": "Loading weights took",
}


def hide_untrue_lines() -> None:
    # It says that a custom scheduler may lose async scheduling, which ours keeps.
    logging.getLogger("vllm.config.scheduler").addFilter(
        lambda record: SCHEDULER not in record.getMessage()
    )
    for name, text in _UNTRUE_OF_OUR_MODELS.items():
        _hide_unless_handed_over(name, text)


def _hide_unless_handed_over(logger: str, text: str) -> None:
    logging.getLogger(logger).addFilter(
        lambda record: text not in record.getMessage() or activation.mode() != "full"
    )
