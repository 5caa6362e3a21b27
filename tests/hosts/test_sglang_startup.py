"""What SGLang does with the plugin before it loads any weights."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature
from atom_plugin.hosts.sglang import seams
from tests.hosts.forks import config_only
from tests.hosts.quantised_configs import each_refusal, quantised
from tests.hosts.start_sglang import resolved_flags

SUPPORTED = re.escape("Supported versions: 0.5.23, 1.0.1")


_INERT = """
import argparse, os, sys
from sglang.srt.plugins import HookRegistry, load_plugins
from sglang.srt.server_args import ServerArgs

before = dict(os.environ)
load_plugins()
from sglang.srt.platforms import current_platform

assert not current_platform.is_out_of_tree()
assert dict(os.environ) == before
assert list(HookRegistry._hooks) == ["sglang.srt.server_args.ServerArgs.add_cli_args"]
ours = [name for name in sys.modules if name.startswith("atom_plugin.hosts.sglang.")]
assert ours == ["atom_plugin.hosts.sglang.plugin"], ours
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
assert parser.parse_args(["--model-path", "any"]).plugin is None
"""


def test_inert_unless_asked_for():
    env = {name: value for name, value in os.environ.items() if name != "ATOM_PLUGIN"}
    subprocess.run([sys.executable, "-c", _INERT], env=env, check=True)


def test_defaults(in_host, llama):
    resolved = in_host(resolved_flags, llama)
    assert resolved["attention_backend"] == resolved["sampling_backend"] == "atom"
    assert resolved["sleep_on_idle"]
    assert resolved["chunked_prefill_size"] > 0
    assert not resolved["disable_radix_cache"]
    assert not resolved["disable_overlap_schedule"]


def test_flags_override_defaults(in_host, llama):
    flags = "--chunked-prefill-size -1 --max-running-requests 7 --page-size 4"
    resolved = in_host(
        resolved_flags, llama, f"{flags} --load-format safetensors --quantization unquant"
    )
    assert resolved["chunked_prefill_size"] == -1
    assert resolved["max_running_requests"] == 7
    assert resolved["page_size"] == 4


@pytest.mark.parametrize(
    ("flags", "feature"),
    [
        ("--enable-hierarchical-cache", Feature.KV_TRANSFER),
        ("--kv-cache-dtype fp8_e5m2", Feature.KV_DTYPE),
        ("--model-impl transformers", Feature.MODEL_IMPLEMENTATION),
        ("--load-format dummy", Feature.LOAD_FORMAT),
    ],
)
def test_a_refused_flag_is_named(in_host, llama, flags, feature):
    with pytest.raises(AtomError, match=re.escape(f"{feature.value} (drop {flags.split()[0]})")):
        in_host(resolved_flags, llama, flags)


@each_refusal
def test_quantisation_that_we_cannot_serve(in_host, tmp_path, family, method, flags, cause):
    with pytest.raises(AtomError, match=cause):
        in_host(resolved_flags, quantised(tmp_path, family, method), flags)


def test_tensor_parallel_sizes_that_cannot_be(in_host, llama, tmp_path):
    with pytest.raises(AtomError, match=r"over 3 ranks.* can: 1, 2, 4, 8, 16, 32$"):
        in_host(resolved_flags, llama, "--tp-size 3")
    with pytest.raises(AtomError, match=re.escape("not ours (drop --tp-size)")):
        in_host(resolved_flags, config_only(tmp_path, "GPT2LMHeadModel", "gpt2"), "--tp-size 2")


def _refused_and_known_flags():
    from sglang.srt.server_args import ServerArgs

    from atom_plugin.hosts.sglang.startup.refusals import FLAGS

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    refused = {f"--{name.replace('_', '-')}" for names in FLAGS.values() for name in names}
    return refused, set(parser._option_string_actions)


def test_every_refused_flag_is_real_and_documented(in_host):
    refused, known = in_host(_refused_and_known_flags)
    page = (Path(__file__).parents[2] / "docs/features.md").read_text()
    assert refused - known == set()
    assert refused - set(re.findall(r"--[a-z0-9-]+", page)) == set()


@pytest.mark.parametrize(
    ("architecture", "model_type", "fields", "feature"),
    [
        ("VaultGemmaForCausalLM", "vaultgemma", {}, Feature.SOFT_CAPPING),
        ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", {}, Feature.LATENT_ATTENTION),
        ("FalconH1ForCausalLM", "falcon_h1", {}, Feature.RECURRENT_STATE),
        ("BertModel", "bert", {}, Feature.POOLING),
    ],
)
def test_a_refused_model_is_told_why(in_host, tmp_path, architecture, model_type, fields, feature):
    with pytest.raises(AtomError, match=re.escape(f"{feature.value} (the model needs it)")):
        in_host(resolved_flags, config_only(tmp_path, architecture, model_type, **fields))


def _resolve_after_upgrade(model, seam, reordered):
    """The installed SGLang, changed as a later release might change it."""
    if reordered:
        seam.replace(lambda self, something_new, *args: None)
    else:
        owner, _, name = seam.target.rpartition(".")
        delattr(seams.Seam(owner, "").resolve(), name)
    resolved_flags(model)


@pytest.mark.parametrize(
    ("seam", "reordered"),
    [(seams.KV_BUDGET, False), (seams.SAMPLE, True), (seams.server_field("use_ray"), False)],
    ids=["removed", "reordered", "flag removed"],
)
def test_a_moved_seam_is_refused(in_host, llama, seam, reordered):
    with pytest.raises(SystemExit, match=f"{re.escape(seam.target)} .*{SUPPORTED}"):
        in_host(_resolve_after_upgrade, llama, seam, reordered)


def _resolve_with_broken_import(model):
    sys.modules["atom_plugin.hosts.sglang.model.wrapper"] = None
    resolved_flags(model)


def test_a_failed_import_stops_start_up(in_host, llama):
    with pytest.raises(SystemExit, match=r"could not be loaded.*sglang\.model\.wrapper"):
        in_host(_resolve_with_broken_import, llama)


def _resolve_without_hooks(model):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    os.environ["SGLANG_PLUGINS"] = "another"
    load_plugins()
    ServerArgs(model_path=model, device="cpu").resolve_once()


def test_half_a_plugin_stops_start_up(in_host, llama):
    with pytest.raises(AtomError, match="SGLANG_PLUGINS"):
        in_host(_resolve_without_hooks, llama)


def test_a_misspelt_setting_stops_start_up(in_host, llama):
    with pytest.raises(SystemExit, match="ATOM_BACKEND='cpuu' is not one of"):
        in_host(resolved_flags, llama, "", {"ATOM_BACKEND": "cpuu"})
