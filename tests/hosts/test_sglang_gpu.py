"""SGLang's real ROCm classes under ours, with only the device queries answered here."""

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.hosts.seams import Field
from tests.hosts.start_sglang import resolved_flags


def _selected(model):
    from sglang.srt.platforms import current_platform

    from atom_plugin.kernels import selection

    resolved = resolved_flags(model)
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


def test_aiters_all_reduce_is_where_we_look(on_rocm):
    """Were it moved, we would only stop fusing it with the norm."""
    field = Field("sglang.srt.distributed.parallel_state:GroupCoordinator.ca_comm", reason="")
    assert on_rocm(Field.fault, field) is None


@pytest.mark.parametrize("flags", ["--enable-memory-saver", "--device cpu"])
def test_refusals_hold(on_rocm, llama, flags):
    with pytest.raises(AtomError, match=f"drop {flags}"):
        on_rocm(resolved_flags, llama, flags)
