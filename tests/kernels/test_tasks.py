"""Whether real shapes give a large machine enough tasks. Nothing is computed."""

import ctypes
from pathlib import Path

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.verify import paged_cases
from tests.kernels.backends import build

pytestmark = pytest.mark.slow
THREADS = 192
LLAMA_8B = AttentionSpec(32, 8, 128, 0.1, torch.bfloat16)
DEEPSEEK = AttentionSpec(128, 1, 576, 0.1, torch.bfloat16, latent=512)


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
def test_a_long_context_is_shared_among_all_threads(spec, sequences):
    library = build("-O0", pool=Path(__file__).with_name("counting_pool.c"))
    backend, pool = CpuBackend(library_path=library), ctypes.CDLL(library)
    backend.library.threads = THREADS
    batch, blocks = paged_cases.paged_batch(sequences, paged_cases.VLLM_PAGING, backend.device)
    shape = 1, spec.kv_heads, paged_cases.VLLM_PAGING.block_size, spec.cached_dim
    cache = KVCache.within(torch.empty(shape, dtype=spec.dtype).expand(blocks, -1, -1, -1), spec)
    op, tokens = backend.attention(spec), len(batch.slots)
    (plan := op.new_plan(Limits(tokens, len(sequences), 1 << 18))).update(batch)
    q = torch.empty(tokens, spec.heads * spec.head_dim, dtype=spec.dtype)
    op.run(q.new_empty((tokens, spec.heads * spec.value_dim)), q, cache, plan)

    jobs = ctypes.c_int64.in_dll(pool, "jobs").value
    tasks = list((ctypes.c_int64 * jobs).in_dll(pool, "tasks"))
    # The short sequences come first, if there are any. Then each wave attends, and merges.
    waves = tasks[min(len(sequences) - 1, 1) :: 2]
    assert waves[0] == 2 * THREADS and set(waves[:-1]) <= {2 * THREADS}
    assert ctypes.c_int64.in_dll(pool, "workspace_bytes").value < 257 << 20
