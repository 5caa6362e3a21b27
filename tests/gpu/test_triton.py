"""The Triton kernels under the interpreter: the shared tests, and what only a GPU back end has."""

import dataclasses
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.gpu import INTERPRETER, Gpu
from atom_plugin.kernels.interface import GELU_TANH, SILU, Projection, Routing
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import cases, paged_cases, self_check
from atom_plugin.kernels.verify.measure import normal
from atom_plugin.quantised import Element, InputQuant
from tests.kernels.test_delta_net import StatePromises
from tests.kernels.test_ops import BATCHES, CLAMPED, REFERENCE, Ops, check, random_logits, sampling

CPU = torch.device("cpu")
MI355X = Gpu(CPU, "gfx950", 256)
SPEC = AttentionSpec(4, 2, 32, 0.2, torch.float32)


class TestTriton(Ops, StatePromises):
    @pytest.fixture
    def backend(self):
        return TritonBackend(dataclasses.replace(INTERPRETER, arch="gfx942"))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_the_other_tiles(arch):
    backend, spec = TritonBackend(Gpu(CPU, arch, 4)), AttentionSpec(6, 2, 64, 0.1, torch.bfloat16)
    check(paged_cases.attention, backend, spec.dtype, spec, BATCHES["ragged"])
    check(cases.vocabulary, backend, torch.float32, spec.dtype, 150, 200, 72)


def test_int4_is_rounded_before_it_is_reordered():
    """With a static scale for each expert, and groups that are no power of two."""
    rounding = InputQuant(Element.INT8)
    coding = cases.Coding(Element.INT4, 96, rounding, static=True, reordered=True)
    backend, dtype = TritonBackend(INTERPRETER), torch.float32
    check(cases.experts, backend, dtype, dtype, 3, 70, 34, 3, 2, CLAMPED, coding=coding)
    coding = dataclasses.replace(coding, input_quant=InputQuant(Element.INT8, 32), static=False)
    check(cases.linear, backend, dtype, dtype, 2, 2050, 5, coding=coding)


@pytest.mark.parametrize("units", [1, 304])
def test_long_and_short_decodes_share_one_number_of_splits(units):
    backend, spec = TritonBackend(Gpu(CPU, "gfx942", units)), AttentionSpec(
        20, 1, 32, 2, SPEC.dtype
    )
    check(paged_cases.attention, backend, spec.dtype, spec, [(1100, 1), (0, 1), (64, 1)])


@pytest.fixture
def grids(monkeypatch):
    """Of each kernel's last launch. None of them runs."""
    grids = {}

    def noting(self, *args, grid, **keywords):
        grids[self.fn.__name__] = grid

    monkeypatch.setattr(InterpretedFunction, "run", noting)
    return grids


@pytest.mark.parametrize("tokens, splits", [(1, 28), (256, 28), (257, 1)])
def test_a_decode_splits_the_inputs_of_deepseeks_router(grids, tokens, splits):
    op = TritonBackend(MI355X).vocabulary(torch.empty(256, 7168, dtype=torch.bfloat16))
    op.logits(torch.empty(tokens, 256), torch.empty(tokens, 7168, dtype=torch.bfloat16))
    assert grids["project"][2] == splits and ("sum_splits" in grids) == (splits > 1)


@pytest.mark.parametrize("rows, is_split", [(16, True), (128, True), (128, False)])
@pytest.mark.parametrize("kind", ["router", "vocabulary"])
def test_the_self_check_runs_each_build_of_a_product(monkeypatch, kind, rows, is_split):
    run = InterpretedFunction.run

    def spoiling(self, *args, grid, **keywords):
        if self.fn.__name__ == "project" and (keywords["ROWS"], grid[2] > 1) == (rows, is_split):
            args = *args[:2], -args[2], *args[3:]
        run(self, *args, grid=grid, **keywords)

    gpu, table = Gpu(CPU, "gfx950", 20), normal(torch.float32, 8, 512) / 20
    arguments = (Projection(table), Routing(2)) if kind == "router" else (table, 1.0, None)
    op, checking = getattr(TritonBackend(gpu), kind)(*arguments), getattr(self_check, kind)
    assert checking(op, gpu, *arguments) <= 1
    monkeypatch.setattr(InterpretedFunction, "run", spoiling)
    assert checking(op, gpu, *arguments) > 1


@pytest.mark.parametrize("drafts", [1, 7])
@pytest.mark.parametrize("kernel", ["decode", "attend_latent", "score_keys"])
def test_a_long_verify_step_fills_the_gpu(grids, kernel, drafts):
    gpu = MI355X
    spec = {
        "decode": AttentionSpec(32, 8, 128, 0.1, torch.bfloat16),
        "attend_latent": AttentionSpec(32, 1, 576, 0.1, torch.bfloat16, latent=512),
        "score_keys": AttentionSpec(64, 1, 128, 1, torch.bfloat16, latent=0, index_topk=2048),
    }[kernel]
    op = (TritonBackend(gpu).indexer if spec.is_indexer else TritonBackend(gpu).attention)(spec)
    plan, x = op.new_plan(Limits(8, 1, 1 << 17)), torch.empty(1 + drafts, 32 * 512)
    plan.update(paged_cases.paged_batch([(9, 1 + drafts)], paged_cases.VLLM_PAGING, CPU)[0])
    cache = KVCache.within(torch.empty(2, spec.kv_heads, 16, spec.cached_dim), spec)
    if spec.is_indexer:
        op.select(x[:, : spec.index_topk], x, x, cache, plan)
    else:
        op.run(x, x, cache, plan)
    assert "prefill" not in grids and math.prod(grids[kernel]) >= gpu.compute_units


def test_a_graph_for_a_larger_step_replays_a_smaller_one():
    """A graph freezes the grid and the addresses, and sees only what `update` writes."""
    captured, blocks = paged_cases.paged_batch([(150, 1)] * 4, paged_cases.VLLM_PAGING, CPU)
    replayed, _ = paged_cases.paged_batch([(140, 1), (3, 1)], paged_cases.VLLM_PAGING, CPU)

    def replay(backend, rows):
        torch.manual_seed(0)
        cache = paged_cases.paged_cache(
            torch.randn(blocks, 2, 16, 64), paged_cases.VLLM_PAGING, SPEC
        )
        q, k, v = torch.randn(4, 256)[:rows].split([128, 64, 64], 1)
        op, out = backend.attention(SPEC), torch.zeros(rows, 128)
        plan = op.new_plan(Limits(4, 4, 200))
        plan.update(captured)
        frozen = dict(vars(plan))
        plan.update(replayed)
        if backend is not REFERENCE:
            vars(plan).update(frozen)
        op.rotate_and_cache(q, k, v, None, cache, plan)
        op.run(out, q, cache, plan)
        return [out[:2], cache.keys, cache.values]

    found, wanted = replay(TritonBackend(INTERPRETER), 4), replay(REFERENCE, 2)
    assert cases.error(found, wanted) <= cases.TOLERANCE[SPEC.dtype]


def test_what_a_block_held_before_does_not_matter():
    batch, blocks = paged_cases.paged_batch([(0, 19), (0, 1)], paged_cases.VLLM_PAGING, CPU)
    cache = paged_cases.paged_cache(
        torch.full((blocks, 2, 16, 64), torch.nan), paged_cases.VLLM_PAGING, SPEC
    )
    q, k, v = torch.randn(20, 256).split([128, 64, 64], 1)
    op, out = TritonBackend(INTERPRETER).attention(SPEC), torch.full((20, 128), torch.nan)
    plan = op.new_plan(Limits(20, 2, 200))
    plan.update(batch)
    op.rotate_and_cache(q, k, v, None, cache, plan)
    op.run(out, q, cache, plan)
    assert out.isfinite().all()


def test_a_step_beyond_the_limits_is_refused():
    plan = TritonBackend(INTERPRETER).attention(SPEC).new_plan(Limits(4, 1, 16))
    with pytest.raises(ValueError, match="1 sequences of 5 tokens exceed"):
        plan.update(paged_cases.paged_batch([(0, 5)], paged_cases.VLLM_PAGING, CPU)[0])


class NoReadBack(TorchDispatchMode):
    """Fails on any torch op that would wait for a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(func.tags), func
        return func(*args, **(kwargs or {}))


def test_planning_and_sampling_read_nothing_back():
    backend, logits, how = TritonBackend(INTERPRETER), random_logits(3, 50), sampling(3, top_p=0.5)
    batch, _ = paged_cases.paged_batch(BATCHES["ragged"], paged_cases.VLLM_PAGING, CPU)
    with NoReadBack():
        backend.attention(SPEC).new_plan(Limits(99, 9, 200)).update(batch)
        backend.sampler().sample(logits, how, torch.empty_like(logits))
        with pytest.raises(AssertionError):
            REFERENCE.sampler().sample(logits, how)


@pytest.mark.parametrize("dtype, gating", [(torch.float32, SILU), (torch.bfloat16, GELU_TANH)])
def test_the_activation_alone(dtype, gating):
    op = TritonBackend(INTERPRETER).activation(dtype, 101, gating)
    assert self_check.activation(op, INTERPRETER, dtype, 101, gating) <= 0.5
