"""Whether real shapes give a large machine enough tasks. Nothing is computed."""

import ctypes
from pathlib import Path

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection
from atom_plugin.kernels.verify import paged_cases
from tests.kernels.backends import build

pytestmark = pytest.mark.slow
THREADS = 192
LLAMA_8B = AttentionSpec(32, 8, 128, 0.1, torch.bfloat16)
DEEPSEEK = AttentionSpec(128, 1, 576, 0.1, torch.bfloat16, latent=512)


@pytest.fixture
def counting():
    """A back end that claims THREADS threads, and its pool."""
    library = build("-O0", pool=Path(__file__).with_name("counting_pool.c"))
    backend = CpuBackend(library_path=library)
    backend.library.threads = THREADS
    return backend, ctypes.CDLL(library)


def tasks_of_each_job(pool):
    jobs = ctypes.c_int64.in_dll(pool, "jobs").value
    return list((ctypes.c_int64 * jobs).in_dll(pool, "tasks"))


def balance(tasks):
    """The share of the threads' time that equal tasks fill."""
    return tasks / (-(-tasks // THREADS) * THREADS)


def unwritten(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 4, 64, 2048])
@pytest.mark.parametrize(
    "outputs, inputs",
    [(6144, 4096), (4096, 4096), (4096, 14336), (24576, 1536), (7168, 16384), (129280, 7168)],
    ids=["Llama qkv", "Llama o", "Llama down", "DeepSeek q", "DeepSeek o", "DeepSeek head"],
)
def test_a_product_keeps_most_threads_busy(counting, outputs, inputs, tokens):
    backend, pool = counting
    op = backend.linear(Projection(unwritten(outputs, inputs)))
    op(unwritten(tokens, outputs), unwritten(tokens, inputs))
    assert balance(tasks_of_each_job(pool)[-1]) >= (0.95 if tokens == 2048 else 0.58)


@pytest.mark.parametrize("tokens, least", [(1, 16), (96, 64), (512, 192)])
def test_a_router_is_cut_into_panels_or_tiles(counting, tokens, least):
    backend, pool = counting
    backend.linear(Projection(unwritten(256, 7168)))(
        unwritten(tokens, 256), unwritten(tokens, 7168)
    )
    assert tasks_of_each_job(pool)[-1] >= least


def test_one_tokens_experts_keep_most_threads_busy(counting):
    backend, pool = counting
    gate, down = Projection(unwritten(9, 2048, 7168)), Projection(unwritten(9, 7168, 2048))
    x, weights = unwritten(1, 7168), torch.ones(1, 9)
    choice = ExpertChoice(weights, torch.arange(9, dtype=torch.int32)[None], weights)
    backend.experts(ExpertWeights(gate, gate, down))(x, x, choice)
    _, gate_up, _, down, _ = tasks_of_each_job(pool)
    assert min(balance(gate_up), balance(down)) > 0.85


@pytest.mark.parametrize(
    "spec, sequences",
    [
        (LLAMA_8B, [(100_000, 5)]),
        (LLAMA_8B, [(100_000, 1), (0, 3), *[(20, 1)] * 200]),
        (DEEPSEEK, [(160_000, 1)]),
        (DEEPSEEK, [(160_000, 4), (50, 4)]),
    ],
    ids=["verify", "among short ones", "latent decode", "latent verify"],
)
def test_a_long_context_is_shared_among_all_threads(counting, spec, sequences):
    backend, pool = counting
    batch, blocks = paged_cases.paged_batch(sequences, paged_cases.VLLM_PAGING, backend.device)
    shape = 1, spec.kv_heads, paged_cases.VLLM_PAGING.block_size, spec.cached_dim
    cache = KVCache.within(torch.empty(shape, dtype=spec.dtype).expand(blocks, -1, -1, -1), spec)
    op, tokens = backend.attention(spec), len(batch.slots)
    (plan := op.new_plan(Limits(tokens, len(sequences), 1 << 18))).update(batch)
    q = torch.empty(tokens, spec.heads * spec.head_dim, dtype=spec.dtype)
    op.run(q.new_empty((tokens, spec.heads * spec.value_dim)), q, cache, plan)

    # The short sequences come first, if there are any. Then each wave attends, and merges.
    waves = tasks_of_each_job(pool)[min(len(sequences) - 1, 1) :: 2]
    assert waves[0] == 2 * THREADS and set(waves[:-1]) <= {2 * THREADS}
    assert ctypes.c_int64.in_dll(pool, "workspace_bytes").value < 257 << 20
