"""The self-check on a host's own cache, and the memory that attention tells the host of."""

import importlib.metadata
import itertools
import logging
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from atom_plugin.contract import AttentionSpec, Batch, ExpandedHead, KVCache, Limits
from atom_plugin.errors import AtomError
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import Call
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import UpProjections
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import attention_check
from atom_plugin.kernels.verify.checked import CheckedBackend
from atom_plugin.log import logger
from tests.gpu.stand_ins import attention as stand_ins
from tests.models.families import save
from tests.runner import Runner

pytestmark = pytest.mark.usefixtures("called")
BF16 = torch.bfloat16
SMALL_MI300 = Gpu(torch.device("cpu"), "gfx942", 1)
PAGED = AttentionSpec(2, 1, 128, 128**-0.5, BF16)
LATENT = AttentionSpec(16, 1, 576, 0.1, BF16, latent=512)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    return caplog


def checked(forced=False):
    backends = [AiterBackend(SMALL_MI300), TritonBackend(SMALL_MI300)]
    return CheckedBackend(backends, SMALL_MI300, forced)


def test_the_cache_is_left_as_it_was_and_its_kernels_are_logged_once(called, log):
    backend, memory = checked(forced=True), torch.randn(70, 1, 16, 256).to(BF16)
    memory[0] = torch.nan
    before, op = memory.clone(), backend.attention(PAGED)
    called.clear()
    for _ in range(2):
        op = backend.for_cache(op, KVCache.within(memory, PAGED))
    assert called == {attention_calls.ASSEMBLY_DECODE: 5}
    assert torch.equal(memory.view(torch.int16), before.view(torch.int16))
    assert log.text.count("prefill runs on triton; decode runs on aiter pa_fwd_asm") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, width, tokens",
    [
        (PAGED, "max_qlen", 2),
        *((LATENT, "max_seqlen_q", n) for n in (2, 4, 8)),
    ],
)
def test_a_kernel_that_fails_only_in_verify_steps_is_caught(monkeypatch, spec, width, tokens):
    find = Call.find

    def skipping(own):
        function = find(own)
        return lambda **given: given.get(width) == tokens or function(**given)

    monkeypatch.setattr(Call, "find", skipping)
    backend, memory = checked(forced=True), torch.zeros((70, 1, 16, spec.cached_dim), dtype=BF16)
    op = backend.attention(spec)
    with pytest.raises(AtomError, match="failed its self-check: its error"):
        backend.for_cache(op, KVCache.within(memory, spec))


def test_each_kernel_of_unified_attention_is_checked(monkeypatch):
    """One takes a sequence whole, and one in segments. Each is compiled apart for decode steps."""
    launched, run = set(), InterpretedFunction.run

    def noting(self, *args, **keywords):
        if "unified_attention" in self.fn.__name__:
            launched.add((self.fn.__name__[-2:], keywords["ALL_DECODE"]))
        return run(self, *args, **keywords)

    monkeypatch.setattr(InterpretedFunction, "run", noting)
    spec = AttentionSpec(1, 1, 16, 0.25, BF16)
    cache = KVCache.within(torch.zeros((70, 1, 16, 32), dtype=BF16), spec)
    op = AiterBackend(SMALL_MI300).attention(spec)
    assert attention_check.attention(op, SMALL_MI300, spec, None, cache) <= 1
    assert launched == set(itertools.product(["2d", "3d"], [False, True]))


@pytest.mark.slow
@pytest.mark.parametrize("forced", [False, True])
def test_a_kernel_that_fails_only_in_the_last_block_is_caught(monkeypatch, log, forced):
    """A build that calls itself new, and has the old assembly."""
    monkeypatch.setattr(importlib.metadata, "version", {"amd-aiter": "0.1.21"}.get)
    monkeypatch.setattr(stand_ins, "paged_reach", lambda: 2**31)
    backend = checked(forced)
    op = backend.attention(PAGED)
    memory = torch.empty((2**18 + 1, 1, 16, 256), dtype=BF16)  # never all touched
    fits, too_large = (KVCache.within(blocks, PAGED) for blocks in (memory[:-1], memory))
    assert "pa_fwd_asm" in backend.for_cache(op, fits).kernels(fits).decode
    if forced:
        with pytest.raises(AtomError, match=r"on bfloat16\[262145, 1, 16, 128\].* failed its self"):
            backend.for_cache(op, too_large)
    else:
        assert backend.for_cache(op, too_large).kernels(too_large) == ("triton", "triton")
        assert [each.levelno for each in log.records].count(logging.WARNING) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("newer_aiter")
@pytest.mark.parametrize("block_size", [1, 64])
def test_a_sparse_fp8_model_stays_on_aiter(called, log, block_size):
    options = {"index_topk": 256, "fp8": True}
    head = ExpandedHead(256, 256)
    latent = AttentionSpec(8, 1, 576, 1 / 16, BF16, latent=512, expanded=head, **options)
    index = AttentionSpec(32, 1, 128, 1.0, BF16, latent=0, **options)
    backend = checked(forced=True)
    ops = {latent: backend.attention(latent), index: backend.indexer(index)}
    called.clear()
    for spec, op in ops.items():
        memory = torch.zeros((4096 // block_size, 1, block_size, spec.head_dim), dtype=torch.uint8)
        backend.for_cache(op, KVCache.within(memory, spec))
        assert not memory.any()
    names = {call.name for call in called}
    assert len(names) == 4 and all(f"aiter {name}" in log.text for name in names)


class PeakMemory(TorchDispatchMode):
    """Of the tensors that torch's ops allocate."""

    held = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, size):
        self.held -= size


def allocating_only(call):
    """What AITER's function allocates, as its source does."""

    def flash(q, out, return_lse, **others):
        return (out, q.new_empty(q.shape[1::-1], dtype=torch.float32)) if return_lse else out

    def scores(Q, KV, weights, **others):
        return weights.new_empty((len(Q), len(KV) + -len(KV) % 256))

    def top_k(logits, numRows, stride0, **others):
        logits.new_empty((numRows, stride0 // 32, 4))

    bodies = {
        attention_calls.FLASH_ATTENTION: flash,
        attention_calls.INDEX_SCORES: scores,
        attention_calls.TOP_K: top_k,
    }
    return bodies.get(call, lambda **keywords: None)


@pytest.mark.parametrize("backend", [TritonBackend, AiterBackend])
@pytest.mark.parametrize("kind", ["dense", "sparse", "indexer"])
def test_the_workspace_covers_the_largest_steps(monkeypatch, backend, kind):
    """At real sizes, on the meta device."""
    monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **keywords: None)
    monkeypatch.setattr(Call, "find", allocating_only)
    limits, gpu = Limits(16384, 512, 163840), Gpu(torch.device("meta"), "gfx942", 304)
    options = {"index_topk": None if kind == "dense" else 2048, "fp8": kind != "sparse"}
    spec = AttentionSpec(
        32, 1, 576, 0.1, BF16, latent=512, expanded=ExpandedHead(192, 128), **options
    )
    if kind == "indexer":
        spec = AttentionSpec(64, 1, 128, 1.0, BF16, latent=0, **options)
    op = (backend(gpu).indexer if kind == "indexer" else backend(gpu).attention)(spec)

    def meta(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    cache = KVCache.within(meta(1 << 16, 1, 16, spec.head_dim, dtype=spec.cache_dtype), spec)
    weights, peaks = UpProjections(meta(32, 512, 128), meta(32, 128, 512)), []
    for sequences, each, length in [
        (1, 1, 163840),
        (512, 1, 163840),
        (9, 8, 163840),
        (1, 16384, 163840),
        (8, 2048, 2048),
    ]:
        tokens, plan = sequences * each, op.new_plan(limits)
        shapes = [sequences + 1], [sequences], [tokens], [sequences, 10240], [tokens]
        on_host = torch.arange(sequences + 1) * each, torch.full([sequences], length)
        plan.update(Batch(*(meta(*shape, dtype=torch.int32) for shape in shapes), each, *on_host))
        q, out = meta(tokens, spec.heads * spec.head_dim), meta(tokens, 32 * 512)
        selected = meta(tokens, 2048, dtype=torch.int32) if spec.index_topk else None
        index_weights, heads = meta(tokens, 64, dtype=torch.float32), meta(tokens, 32, 192)
        with PeakMemory() as memory:
            if kind == "indexer":
                op.select(selected, q, index_weights, cache, plan)
            else:
                parts = heads[..., :128], heads[..., 128:]
                for rows, own in op.run_expanded(out[:, : 32 * 128], *parts, weights, cache, plan):
                    op.run(out[rows], q[rows], cache, own, selected)
        peaks.append(memory.peak)
    assert op.workspace_bytes(limits) / 2 < max(peaks) <= op.workspace_bytes(limits)


@pytest.mark.slow
def test_vllms_memory_profile_counts_the_indexers_workspace(tmp_path):
    """vLLM runs the model with no sequences, so attention itself allocates nothing."""
    from vllm.forward_context import ForwardContext, override_forward_context

    from atom_plugin.hosts.vllm.gpu.wrapper import AtomGpuModel

    model = AtomGpuModel.__new__(AtomGpuModel)  # its constructor needs an engine
    model._has_connector = False
    folder, backend = save(tmp_path, "glm_moe_dsa"), TritonBackend(SMALL_MI300)
    model.decoder = Runner(folder, backend, BF16, context=2048, sequences=1).model
    tokens = torch.tensor([5, 6])
    with override_forward_context(ForwardContext({}, None, {})), PeakMemory() as memory:
        model.forward(tokens, tokens)
    scores = 4 * 2048 * 2048
    assert scores < memory.peak < 1.1 * scores
