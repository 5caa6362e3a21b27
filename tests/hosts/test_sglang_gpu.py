"""SGLang's real ROCm classes under ours, with only the device queries answered here."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import Mock

import pytest

from atom_plugin.errors import AtomError
from tests.e2e.server import LOOPBACK
from tests.gpu.rocm_machine import MEMORY, answer_device_queries
from tests.hosts.forks import config_only, forks_of
from tests.hosts.quantised_configs import AWQ, FP8, LLAMA, quantised
from tests.hosts.test_sglang_startup import _resolve


@pytest.fixture(scope="module")
def on_rocm():
    with forks_of(_import_sglang) as run:
        yield run


class _EmptyGpuLibraries:
    """On ROCm, SGLang imports kernel libraries that cannot load here. None of them may be run."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("aiter", "common_ops"):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return Mock(side_effect=AssertionError(f"{module.__name__}.{name} was called"))

        module.__file__, module.__getattr__ = None, attribute


def _import_sglang():
    os.environ.update(LOOPBACK, ATOM_PLUGIN="1")
    answer_device_queries()
    sys.meta_path.append(_EmptyGpuLibraries())
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils import common

    common.get_amdgpu_memory_capacity = lambda: MEMORY >> 20  # It would ask rocminfo.
    try:
        load_plugins()
    except SystemExit as error:  # which would end the pool without a word
        raise RuntimeError(error) from None


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM")


def _selected(model):
    from sglang.srt.platforms import current_platform

    from atom_plugin.kernels import selection

    resolved = _resolve(model)
    return {
        "platform": [each.__name__ for each in type(current_platform).__mro__[:3:2]],
        "device": resolved["device"],
        "back ends": (resolved["attention_backend"], resolved["sampling_backend"]),
        "page": resolved["page_size"],
        "overlap": not resolved["disable_overlap_schedule"],
        "graphs": (not resolved["disable_cuda_graph"], not resolved["disable_prefill_cuda_graph"]),
        "pool": current_platform.get_kv_pool_cls(kind="mha").__name__,
        "kernels": (selection.backend().name, selection.backend().isa),
    }


def test_a_gpu_is_taken_without_a_flag(on_rocm, llama):
    assert on_rocm(_selected, llama) == {
        "platform": ["AtomGpuPlatform", "RocmSRTPlatform"],
        "device": "cuda",
        "back ends": ("atom", "atom"),
        "page": 16,
        "overlap": True,
        "graphs": (True, False),
        "pool": "AtomKVPool",
        "kernels": ("aiter", "gfx942"),
    }


@pytest.mark.parametrize("flags", ["--enable-lora", "--device cpu"])
def test_refusals_hold(on_rocm, llama, flags):
    with pytest.raises(AtomError, match=f"drop {flags}"):
        on_rocm(_resolve, llama, flags)


def _who_quantises(model):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.utils import get_model_architecture

    config = ModelConfig(model)
    return get_model_architecture(config)[0].__module__.partition(".")[0], bool(config.quantization)


@pytest.mark.slow  # SGLang imports all its models
def test_another_format_goes_to_sglangs_own_model(on_rocm, tmp_path):
    assert on_rocm(_who_quantises, quantised(tmp_path, LLAMA, AWQ)) == ("sglang", True)
    assert on_rocm(_who_quantises, quantised(tmp_path, LLAMA, FP8)) == ("atom_plugin", False)
