"""Whole models are captured on a host's dummy batch, and replayed on others."""

import functools

import pytest
import torch

from atom_plugin.kernels.gpu import INTERPRETER, Gpu
from atom_plugin.kernels.selection import gpu_backends
from atom_plugin.kernels.triton.plan import DevicePlan
from atom_plugin.kernels.verify.checked import CheckedBackend
from tests.gpu.graphs import placement
from tests.gpu.graphs.decoding import CONTEXT, CapturedDecoder
from tests.gpu.graphs.hosts import Sglang, Vllm
from tests.gpu.graphs.memory import GraphError
from tests.gpu.graphs.models import MODELS, TINY

_LATENT_ASSEMBLY = "mla_decode_stage1_asm_fwd"
# Each ends with the launches that it is there for.
CASES = [
    ("dense", Vllm, "aiter", "gfx942", "pa_fwd_asm"),
    ("dense", Sglang, "aiter", "gfx950", "pa_fwd_asm"),
    ("fp8 cache", Vllm, "aiter", "gfx942", "scrub_unused"),
    ("fp8 cache", Sglang, "triton", "gfx950", "decode"),
    ("window and sinks", Sglang, "aiter", "gfx950", "scrub_unused"),
    ("window and sinks", Vllm, "triton", "gfx942", "decode route project_pairs"),
    ("fp8 experts", Sglang, "aiter", "gfx942", "fused_moe gemm_a8w8_bpreshuffle_ck"),
    ("mxfp4 experts", Vllm, "aiter", "gfx950", "fused_moe gemm_a4w4_asm"),
    ("mxfp4 experts", Sglang, "triton", "gfx942", "project_pairs"),
    ("latent", Vllm, "aiter", "gfx950", f"{_LATENT_ASSEMBLY} biased_grouped_topk fused_moe"),
    ("fp8 latent", Sglang, "aiter", "gfx942", f"{_LATENT_ASSEMBLY} fused_moe"),
    ("fp8 latent", Vllm, "triton", "gfx950", "attend_latent project_pairs"),
    ("sparse", Vllm, "aiter", "gfx942", f"{_LATENT_ASSEMBLY} top_k_per_row_decode"),
    ("sparse", Sglang, "triton", "gfx950", "attend_latent score_keys keep_best"),
    ("int8", Vllm, "triton", "gfx942", "project"),
    ("soft cap", Sglang, "triton", "gfx942", "decode"),
    ("scaled queries", Vllm, "triton", "gfx942", "decode"),
    ("two ranks", Sglang, "triton", "gfx942", "all_reduce all_gather"),
    ("shared by replicas", Vllm, "aiter", "gfx950", "all_reduce fused_moe"),
    ("shared by replicas", Sglang, "triton", "gfx942", "all_reduce project_pairs"),
    ("fused all-reduce", Vllm, "aiter", "gfx942", "custom_fused_ar_rms"),
]
# With the number of drafts.
VERIFY_CASES = [
    ("dense", Vllm, "aiter", "gfx942", 3, "pa_fwd_asm"),
    ("dense", Sglang, "aiter", "gfx950", 1, "pa_fwd_asm"),
    ("dense", Sglang, "aiter", "gfx950", 4, "decode merge"),
    ("fp8 cache", Vllm, "aiter", "gfx942", 2, "scrub_unused"),
    ("window and sinks", Sglang, "triton", "gfx942", 2, "decode"),
    ("latent", Vllm, "aiter", "gfx950", 3, f"{_LATENT_ASSEMBLY} merge_latent"),
    ("latent", Sglang, "aiter", "gfx942", 1, f"{_LATENT_ASSEMBLY} merge_latent"),
    ("fp8 latent", Sglang, "aiter", "gfx950", 1, _LATENT_ASSEMBLY),
    ("sparse", Vllm, "aiter", "gfx942", 1, f"{_LATENT_ASSEMBLY} top_k_per_row_decode"),
    ("sparse", Sglang, "triton", "gfx950", 1, "attend_latent score_keys keep_best"),
]


@pytest.fixture
def check(tmp_path, monkeypatch, newer_aiter):
    """Gives the names of the graph's launches."""
    # Each op goes to the first back end that covers it. The self-check has tests of its own.
    monkeypatch.setattr(CheckedBackend, "_fault", lambda *_: None)

    def capture_and_replay(model, host, kernels="triton", arch="gfx942", drafts=0):
        folder, gpu = model.save(tmp_path), Gpu(placement.CARD, arch, INTERPRETER.compute_units)
        with torch.inference_mode(), placement.enforced():
            backend = CheckedBackend(gpu_backends(gpu, kernels), gpu, forced=True)
            decoder = CapturedDecoder(model, folder, backend, host, drafts)
            decoder.check()
        return {each.name for each in decoder.graph.launches}

    return capture_and_replay


def test_a_small_model_on_triton(check):
    assert {"rotate_and_cache", "decode", "merge"} <= check(TINY, Vllm)


@pytest.mark.slow
@pytest.mark.parametrize("name, host, kernels, arch, wanted", CASES)
def test_every_kind_of_op(check, name, host, kernels, arch, wanted):
    assert set(wanted.split()) <= check(MODELS[name], host, kernels, arch)


@pytest.mark.slow
def test_a_verify_step_on_triton(check):
    launches = check(TINY, Sglang, drafts=2)
    assert {"decode", "merge"} <= launches and "prefill" not in launches


@pytest.mark.slow
@pytest.mark.parametrize("name, host, kernels, arch, drafts, wanted", VERIFY_CASES)
def test_every_kind_of_verify_step(check, name, host, kernels, arch, drafts, wanted):
    launches = check(MODELS[name], host, kernels, arch, drafts)
    assert set(wanted.split()) <= launches and "prefill" not in launches


class _Fault:
    """Planted where a step is planned, which no graph holds, and where an op reads the plan."""

    def planning(self, plan, batch):
        self.longest = max(batch.seq_lens.tolist(), default=0)

    def reading(self, plan):
        pass


class _FrozenLength(_Fault):
    message = "logits are off"

    def reading(self, plan):
        plan.block_table[:, -(-self.longest // 16) :] = 0


class _FrozenValueThatIsHarmlessSoFar(_Fault):
    message = "clamp_.* depends on the batch"

    def reading(self, plan):
        plan.seq_lens.clamp_(max=CONTEXT + self.longest)


class _LengthReadBack(_Fault):
    message = "item at .* waits for the device"

    def reading(self, plan):
        plan.seq_lens.max().item()


class _ListUploaded(_Fault):
    message = "copies Python's data to the device"

    def reading(self, plan):
        plan.seq_lens.new_tensor([0, plan.sequences])


class _ReplacedBuffer(_Fault):
    message = "has been freed or moved"

    def planning(self, plan, batch):
        plan.slots = plan.slots.clone()


class _ReplacedBufferThatLivesOn(_Fault):
    message = "wrote to other blocks"

    def __init__(self):
        self.kept = []

    def planning(self, plan, batch):
        self.kept.append(plan.slots.fill_(-1) if self.kept else plan.slots)
        plan.slots = plan.slots.clone()


class _EvictedFromACache(_Fault):
    """As AITER's latent decoding keeps its splits, unless it is given them."""

    message = "add_.* has been freed or moved"

    def __init__(self):
        self.zeros = functools.lru_cache(1)(lambda n: torch.zeros(n, device=placement.CARD).int())

    def reading(self, plan):
        plan.seq_lens[:1].add_(self.zeros(plan.max_query_len)[:1])


class _WorkspaceFromThePool(_Fault):
    message = "kept after the capture"

    def reading(self, plan):
        self.workspace = torch.empty_like(plan.seq_lens)


class _PaddingWithASlot(_Fault):
    message = "wrote to other blocks"

    def reading(self, plan):
        if torch.cuda.is_current_stream_capturing():
            plan.slots.clamp_(min=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", _Fault.__subclasses__())
def test_a_planted_fault_is_found(check, monkeypatch, kind):
    fault, update, of = kind(), DevicePlan.update, DevicePlan.of

    def faulty_update(plan, batch):
        fault.planning(plan, batch)
        update(plan, batch)

    def faulty_of(plan):
        fault.reading(plan)
        return of(plan)

    monkeypatch.setattr(DevicePlan, "update", faulty_update)
    monkeypatch.setattr(DevicePlan, "of", faulty_of)
    with pytest.raises(GraphError, match=fault.message):
        check(TINY, Vllm)
