"""What vLLM does with the plugin before it loads any weights."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature
from atom_plugin.hosts.vllm import seams
from tests.conftest import is_since
from tests.hosts.forks import config_only
from tests.hosts.quantised_configs import FP8, LLAMA, each_refusal, quantised
from tests.hosts.start_vllm import resolve, who_serves

FEATURES_PAGE = Path(__file__).parents[2] / "docs/features.md"


def _summary(*args):
    config = resolve(*args)
    cache, scheduler = config.cache_config, config.scheduler_config
    return {
        "on": (cache.enable_prefix_caching, scheduler.enable_chunked_prefill),
        "async": scheduler.async_scheduling,
        "fits context": config.model_config.original_max_model_len == -1,
        "kv bytes": cache.kv_cache_memory_bytes,
    }


def test_defaults_and_the_flags_that_override_them(in_host, llama):
    defaults = {"on": (True, True), "async": True, "fits context": True, "kv bytes": None}
    assert in_host(_summary, llama) == defaults
    flags = "--no-enable-prefix-caching --no-async-scheduling"
    overridden = {"on": (False, True), "async": False, "fits context": False, "kv bytes": 2**31}
    assert in_host(_summary, llama, flags, {"VLLM_CPU_KVCACHE_SPACE": "2"}) == overridden


@pytest.mark.parametrize(
    "flags, feature",
    [
        *[("--enable-lora-embedding-modules --enable-lora", "LORA_TARGETS")] * is_since("0.35"),
        ("--enable-dbo", "BATCH_OVERLAP"),
        ("--kv-cache-dtype fp8_e5m2", "KV_DTYPE"),
        ("--enable-prompt-embeds", "PROMPT_EMBEDDINGS"),
        ("--cpu-offload-gb 1", "WEIGHT_OFFLOAD"),
        ("--load-format dummy", "LOAD_FORMAT"),
        ("--enable-sleep-mode", "SLEEP"),
        *[("""--model-share-config '{"port": 1}'""", "LOAD_FORMAT")] * is_since("0.36"),
    ],
)
def test_a_refused_flag_is_named_and_documented(in_host, llama, flags, feature):
    flag = flags.split()[0]
    with pytest.raises(AtomError, match=re.escape(f"{Feature[feature].value} (drop {flag})")):
        in_host(_summary, llama, flags)
    assert flag in FEATURES_PAGE.read_text()


@each_refusal
def test_quantisation_that_we_cannot_serve(in_host, tmp_path, family, method, flags, cause):
    with pytest.raises(AtomError, match=cause):
        in_host(_summary, quantised(tmp_path, family, method), flags)


@pytest.mark.parametrize("flags", ["", "--quantization fp8 --kv-cache-dtype fp8"])
def test_vllm_is_not_shown_a_format_of_ours(in_host, tmp_path, flags):
    parts = in_host(who_serves, quantised(tmp_path, LLAMA, FP8), flags)
    assert set(parts.values()) == {"atom_plugin"}


def test_tensor_parallel_sizes_that_cannot_be(in_host, llama, tmp_path):
    with pytest.raises(AtomError, match=r"over 3 ranks.* can: 1, 2, 4, 8, 16, 32$"):
        in_host(_summary, llama, "--tensor-parallel-size 3")
    with pytest.raises(AtomError, match=re.escape("not ours (drop --tensor-parallel-size)")):
        in_host(_summary, config_only(tmp_path, "GPT2LMHeadModel", "gpt2"), "-tp 2")


def test_a_rival_worker_is_refused(in_host, llama):
    with pytest.raises(AtomError, match="drop --worker-cls"):
        in_host(_summary, llama, "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker")


def _build_attention(model, options):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention

    with set_current_vllm_config(resolve(model)):
        Attention(2, 64, 0.125, prefix="layers.0", **options)


@pytest.mark.parametrize(
    "options, feature",
    [
        ({"alibi_slopes": [0.5, 0.25]}, Feature.ALIBI),
        ({"logits_soft_cap": 50.0}, Feature.SOFT_CAPPING),
        ({"sinks": [0.0, 0.0]}, Feature.SINKS),
        ({"attn_type": "encoder_only"}, Feature.ENCODER),
    ],
)
def test_what_a_fallback_model_asks_of_attention(in_host, llama, options, feature):
    with pytest.raises(AtomError, match=re.escape(f"{feature.value} (the model needs it)")):
        in_host(_build_attention, llama, options)


def _start_after_upgrade(model, seam):
    """The installed vLLM, changed as a later release might change it."""
    if seam.parameters:
        seam.replace(lambda something_new, *args: None)
    else:
        owner, _, name = seam.target.rpartition(".")
        delattr(seams.Seam(owner, "").resolve(), name)
    resolve(model)
    import atom_plugin.hosts.vllm.cpu.worker  # noqa: F401


@pytest.mark.parametrize("seam", [seams.LOGPROBS, seams.WORKER[0]], ids=["reordered", "removed"])
def test_a_moved_seam_is_refused(in_host, llama, seam):
    named = f"{re.escape(seam.target)} .*Supported versions: 0.35.0, 0.36.0, 0.34.0"
    with pytest.raises(AtomError, match=named):
        in_host(_start_after_upgrade, llama, seam)


def _start_with_a_renamed_field(model):
    from vllm.v1.request import Request

    code = Request.__init__.__code__
    names = tuple(name.replace("num_output_placeholders", "num_holes") for name in code.co_names)
    Request.__init__.__code__ = code.replace(co_names=names)
    resolve(model)


def test_a_renamed_field_that_we_write_is_refused(in_host, llama):
    with pytest.raises(SystemExit, match=r"Request\.num_output_placeholders is missing"):
        in_host(_start_with_a_renamed_field, llama)


def _start_on_another_platform(model):
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()
    resolve(model)


def test_start_up_stops_if_our_platform_is_not_in_use(in_host, llama):
    with pytest.raises(SystemExit, match=r"the platform in use is vllm\.platforms\.cpu"):
        in_host(_start_on_another_platform, llama)
    with pytest.raises(SystemExit, match="VLLM_TARGET_DEVICE=cpu"):
        in_host(_summary, llama, "", {"VLLM_TARGET_DEVICE": "cpu"})


_INERT = """
import os
from vllm import ModelRegistry
from vllm.config import SchedulerConfig
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

def state():
    return dict(os.environ), dict(ModelRegistry.models), SchedulerConfig.get_scheduler_cls

before = state()
load_general_plugins()
assert state() == before
assert not type(current_platform).__module__.startswith("atom_plugin")
"""


def test_inert_unless_asked_for():
    env = {name: value for name, value in os.environ.items() if name != "ATOM_PLUGIN"}
    subprocess.run([sys.executable, "-c", _INERT], env=env, check=True)
