"""Latent prefill in its expanded form, and what else a GPU sizes by the step."""

from dataclasses import replace

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead, Limits
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.triton.indexer import TritonIndexer
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from tests import oracle
from tests.kernels.test_ops import REFERENCE, each_dtype
from tests.models.families import TOKENS, save
from tests.runner import Runner

CPU = torch.device("cpu")
TRITON = TritonBackend(INTERPRETER)
SPEC = AttentionSpec(2, 1, 56, 0.15, torch.float32, latent=40, expanded=ExpandedHead(24, 12))


def check_expanded(op, spec, step, paging=paged_cases.VLLM_PAGING):
    """Returns the rows that were left for the absorbed form."""
    found, left = attention_check.attend_expanded(op, CPU, spec, step, paging)
    wanted, _ = attention_check.attend_expanded(REFERENCE.attention(spec), CPU, spec, step, paging)
    for rows in left:
        wanted[rows] = 0
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[spec.dtype]
    return left


@each_dtype
def test_prefills_that_share_a_launch(dtype):
    spec = replace(SPEC, dtype=dtype)
    step = [(30, 1), (0, 70), (3, 9), (5, 0), (0, 10), (9, 2)]
    assert check_expanded(TRITON.attention(spec), spec, step) == [slice(0, 1), slice(90, 93)]


@pytest.mark.parametrize("fp8", [False, True])
def test_a_context_of_several_pieces(fp8):
    spec = replace(SPEC, fp8=fp8, cache_scales=(0.7, 0.7), expanded=ExpandedHead(32, 32))
    left = check_expanded(TRITON.attention(spec), spec, [(150, 60)], paged_cases.SGLANG_PAGING)
    assert left == [slice(60, 61)]


def test_a_short_chunk_of_a_long_context_stays_absorbed():
    assert check_expanded(TRITON.attention(SPEC), SPEC, [(200, 9)]) == [slice(0, 10)]


def test_sparse_attention_is_expanded_while_it_keeps_every_key():
    spec = replace(SPEC, index_topk=20)
    assert check_expanded(TRITON.attention(spec), spec, [(2, 18), (2, 19)]) == [slice(18, 38)]


def test_a_step_that_a_graph_may_replay_is_sized_by_the_limits():
    plan = TRITON.attention(SPEC).new_plan(Limits(32, 4, 4096))
    for tokens, longest, prefills in [(9, 41, 1), (8, 4096, 0)]:
        plan.update(
            paged_cases.paged_batch([(40, 1), (0, tokens)], paged_cases.VLLM_PAGING, CPU)[0]
        )
        assert (plan.longest, len(plan.prefills)) == (longest, prefills)


def test_the_indexers_scores_are_sized_by_the_step(monkeypatch):
    spec = AttentionSpec(4, 1, 16, 1.0, torch.float32, latent=0, index_topk=20)
    op, shapes, keep_best = TRITON.indexer(spec), [], TritonIndexer._keep_best

    def noting(self, selected, scores, step):
        shapes.append(None if scores is None else tuple(scores.shape))
        keep_best(self, selected, scores, step)

    monkeypatch.setattr(TritonIndexer, "_keep_best", noting)
    new_plan, step = op.new_plan, [(70, 1), (30, 10), (0, 9), (0, 12)]
    op.new_plan = lambda limits: new_plan(replace(limits, context=1 << 20))
    found, wanted = (
        paged_cases.selection(each, CPU, spec, step) for each in (op, REFERENCE.indexer(spec))
    )
    assert torch.equal(found, wanted) and shapes == [(10, 48), (1, 80), None]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_a_model_with_both_forms_in_one_step(tmp_path, monkeypatch, family):
    sizes = {"index_topk": 24} if family == "glm_moe_dsa" else {}
    runner = Runner(save(tmp_path, family, **sizes), TRITON, torch.float32, context=48, sequences=3)
    op_type, launches = type(TRITON.attention(SPEC)), []
    flash = op_type._flash_attention
    monkeypatch.setattr(
        op_type, "_flash_attention", lambda *a: (launches.append(a[-1]), flash(*a))[1]
    )
    first = runner.step([TOKENS[:4], TOKENS[:3], TOKENS[:20]])
    second = runner.step([TOKENS[4:5], TOKENS[3:22], TOKENS[20:29]])
    wanted = oracle.logits(oracle.load(tmp_path), TOKENS[:29])
    for found in map(torch.cat, zip(first, second, strict=True)):
        torch.testing.assert_close(found, wanted[: len(found)], atol=1e-4, rtol=0)
    assert {wave.first_sequence for wave in launches} == {1, 2}
