"""How the start-up tests take SGLang as far as its resolved flags. Each call runs in a fork."""

import os
import shlex

from atom_plugin.hosts.cards import CARDS
from tests.e2e.server import LOOPBACK

OVERRIDES = "--json-model-override-args"
EXTRAS = "--model-loader-extra-config"
MODELS = "srt/models"


def import_host():
    os.environ.update(LOOPBACK, ATOM_PLUGIN="1", SGLANG_EXTERNAL_MODEL_PACKAGE="atom_plugin.hosts")
    from atom_plugin.hosts.sglang import seams

    for seam in seams.SHELL:
        seam.fault()  # which imports it
    import atom_plugin.hosts.sglang.model.verification
    import atom_plugin.hosts.sglang.startup.resolution  # noqa: F401


def import_host_on_rocm():
    from atom_plugin.hosts.dry_run import prepare_process
    from atom_plugin.hosts.sglang import dry_run

    os.environ.update(LOOPBACK)
    prepare_process(CARDS["mi300x"])
    dry_run.import_host(CARDS["mi300x"])


def resolve(model, flags="", env=()):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    os.environ.update(env)
    load_plugins()
    argv = ["--model-path", str(model), "--plugin", "atom", "--skip-tokenizer-init"]
    server_args = prepare_server_args([*argv, *shlex.split(flags)])
    server_args.resolve_once()
    return server_args


def resolved_flags(*args):
    resolved = resolve(*args).resolved_dict()
    return {name: value for name, value in resolved.items() if isinstance(value, int | str)}


def served_model(model, flags=""):
    """The config that our model would be given, and its dtype."""
    from atom_plugin.hosts.sglang import seams
    from atom_plugin.hosts.sglang.startup import model_config

    served = seams.MODEL_CONFIG.resolve()(resolve(model, flags))
    return model_config.fields_of(served.hf_config), served.dtype


def who_serves(model, flags=""):
    """The package of each part that would be used. The engine is a new process, and asks afresh."""
    from atom_plugin import activation
    from atom_plugin.hosts.sglang import seams

    server_args = resolve(model, flags)
    served = seams.MODEL_CONFIG.resolve()(server_args)
    ours = {
        "model": activation.mode() == "full",
        "attention": server_args.resolved_dict()["attention_backend"] == "atom",
        "scheduler": activation.mode() != "off",
        "quantisation": not served.quantization,
    }
    assert ("LlamaForCausalLM" in seams.MODELS.resolve()) == ours["model"]
    return {part: "atom_plugin" if is_ours else "sglang" for part, is_ours in ours.items()}


def unknown_flags():
    import msgspec
    from sglang.srt.server_args import ServerArgs

    from atom_plugin.hosts.sglang.startup.flags import TABLE

    return [each.name for each in msgspec.structs.fields(ServerArgs) if not TABLE.knows(each.name)]


def speculation_of(model, flags):
    from atom_plugin.hosts.sglang import seams
    from atom_plugin.hosts.sglang.startup.model_config import fields_of
    from atom_plugin.hosts.sglang.startup.speculation import asked_of

    server_args = resolve(model, flags)
    target = fields_of(seams.MODEL_CONFIG.resolve()(server_args).hf_config)
    return asked_of(seams.RESOLVED.resolve()(server_args), target)
