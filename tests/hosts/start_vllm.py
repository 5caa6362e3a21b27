"""How the start-up tests take vLLM as far as its resolved config. Each call runs in a fork."""

import dataclasses
import os
import shlex

from atom_plugin.hosts.cards import CARDS, answer_device_queries
from tests.e2e.server import LOOPBACK

OVERRIDES = "--hf-overrides"
EXTRAS = "--additional-config"
MODELS = "model_executor/models"


def import_host():
    os.environ.update(LOOPBACK, ATOM_PLUGIN="1")
    import vllm.engine.arg_utils
    import vllm.entrypoints.launchers.launcher
    import vllm.v1.core.sched.async_scheduler  # noqa: F401

    from atom_plugin.hosts.vllm import seams

    for seam in seams.WORKER:
        seam.fault()  # which imports it
    _import_what_each_fork_needs()


def import_host_on_rocm():
    os.environ.update(LOOPBACK, ATOM_PLUGIN="1")
    answer_device_queries(CARDS["mi300x"])
    import vllm.engine.arg_utils
    import vllm.v1.worker.gpu_worker  # noqa: F401

    _import_what_each_fork_needs()


def _import_what_each_fork_needs():
    import vllm.entrypoints.launchers.launcher
    import vllm.model_executor.layers.quantization  # noqa: F401


def resolve(model, flags="", env=()):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    os.environ.update(env)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    argv = ["--model", str(model), "--plugin", "atom", "--skip-tokenizer-init", *shlex.split(flags)]
    return AsyncEngineArgs.from_cli_args(parser.parse_args(argv)).create_engine_config()


def served_model(model, flags=""):
    """The config that our model would be given, and its dtype."""
    from atom_plugin.hosts.vllm.model.wrapper import served_fields

    config = resolve(model, flags).model_config
    return served_fields(config), config.dtype


def who_serves(model, flags=""):
    """The package of each part that would be used."""
    from vllm import ModelRegistry

    config = resolve(model, flags)
    served = config.model_config
    model_class, _ = ModelRegistry.resolve_model_cls(served.architectures, served)
    parts = {
        "model": model_class.__module__,
        "attention": config.parallel_config.worker_cls,  # Only our worker has ours.
        "scheduler": config.scheduler_config.get_scheduler_cls().__module__,
        "quantisation": "vllm" if served.quantization else "atom_plugin",
    }
    return {part: name.partition(".")[0] for part, name in parts.items()}


def unknown_flags():
    from vllm.engine.arg_utils import AsyncEngineArgs

    from atom_plugin.hosts.vllm.startup.flags import TABLE

    return [each.name for each in dataclasses.fields(AsyncEngineArgs) if not TABLE.knows(each.name)]


def speculation_of(model, flags):
    from atom_plugin.hosts.vllm.startup.speculation import asked_of

    return asked_of(resolve(model, flags))
