"""Latent attention on AITER, whose assembly is stood in for."""

import pytest

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.verify import paged_cases
from tests.gpu.test_aiter_attention import BF16, MI300, each_paging
from tests.kernels.test_ops import check

pytestmark = pytest.mark.usefixtures("called")


@each_paging
def test_sparse_latent_attention(called, paging):
    spec = AttentionSpec(16, 1, 48, 0.15, BF16, latent=32, index_topk=20)
    step = [(0, 3), (70, 1), (5, 0), (18, 4)]
    check(paged_cases.attention, AiterBackend(MI300), BF16, spec, step, paging, padding=1)
    assert called == {attention_calls.SPARSE_LATENT: 1}


@pytest.mark.parametrize("step, by_assembly", [([(0, 1), (40, 1)], 1), ([(9, 2)], 0)])
def test_dense_latent_attention_by_round_trip(called, step, by_assembly):
    spec = AttentionSpec(16, 1, 576, 0.05, BF16, latent=512)
    check(paged_cases.attention, AiterBackend(MI300), BF16, spec, step, padding=1)
    assert called[attention_calls.LATENT_DECODE] == by_assembly
