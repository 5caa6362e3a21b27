"""AITER's paged attention in assembly, through our adapter and without its guards."""

import itertools
import math

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels.aiter import attention, layout
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE
from tests.gpu.emulator.library.release import IS_CHECKOUT

pytestmark = pytest.mark.only_on("gfx942", "gfx950")
BF16, ASSEMBLY = torch.bfloat16, "_noquant_gqa"
SPEC = AttentionSpec(32, 2, 128, 128**-0.5, BF16)
GROUPS_OF_8, MULTI_TOKEN = AttentionSpec(16, 2, 128, 128**-0.5, BF16), "_mtp_msk1"
BLOCK_BYTES = 2 * 16 * 256 * 2
REACH = 2**32 if IS_CHECKOUT else 2**31  # in bytes


def error(aiter, gpu, spec=SPEC, paging=paged_cases.VLLM_PAGING, within=None, tokens=(1,)):
    """Of enough decodes for the assembly to be chosen. Unused slots hold NaN."""
    lengths = [0, 15, 16, 255, 256, 600, *range(2 * gpu.compute_units // spec.heads)]
    step = list(zip(lengths, itertools.cycle(tokens)))
    found = attention_check.attend(aiter.attention(spec), CPU, spec, step, paging, within)
    wanted = attention_check.attend(REFERENCE.attention(spec), CPU, spec, step, paging)
    return cases.error(found, wanted)


def cache_of(size):
    """Only the blocks that are used take any memory."""
    return KVCache.within(torch.empty((size // BLOCK_BYTES, 2, 16, 256), dtype=BF16), SPEC)


@pytest.mark.parametrize(
    "heads, kv_heads, dtype, interleaved",
    [
        (32, 4, BF16, True),
        (32, 2, BF16, False),
        (24, 2, torch.float16, True),
        (16, 2, torch.float16, False),
        (24, 8, BF16, True),
        (8, 8, BF16, False),
    ],
    ids=str,
)
def test_decoding(aiter, gpu, ran, heads, kv_heads, dtype, interleaved):
    spec = AttentionSpec(heads, kv_heads, 128, 128**-0.5, dtype)
    paging = paged_cases.Paging(16, interleaved, torch.int32)
    assert error(aiter, gpu, spec, paging) <= cases.TOLERANCE[dtype]
    assert ran(ASSEMBLY)


@pytest.mark.parametrize(
    "heads, kv_heads, dtype, tokens",
    [(32, 4, BF16, [4]), (28, 4, torch.float16, [3, 2, 0, 1]), (24, 8, BF16, [2])],
    ids=str,
)
def test_verifying(aiter, gpu, ran, heads, kv_heads, dtype, tokens):
    spec = AttentionSpec(heads, kv_heads, 128, 128**-0.5, dtype)
    assert error(aiter, gpu, spec, tokens=tokens) <= cases.TOLERANCE[dtype]
    assert ran(MULTI_TOKEN)


def test_verifying_in_the_last_blocks_within_reach(aiter, gpu, ran):
    cache = cache_of(REACH)
    cache.keys[0] = cache.values[0] = torch.nan
    assert error(aiter, gpu, GROUPS_OF_8, within=cache, tokens=[2]) <= cases.TOLERANCE[BF16]
    assert ran(MULTI_TOKEN)


def test_it_passes_the_self_check(aiter, gpu, ran):
    op = aiter.attention(GROUPS_OF_8)
    assert attention_check.attention(op, gpu, GROUPS_OF_8, None, cache_of(1 << 25)) <= 1
    assert ran(MULTI_TOKEN)


def test_unguarded_the_assembly_is_wrong_for_five_tokens(aiter, gpu, ran, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_VERIFIED_TOKENS", 5)
    assert error(aiter, gpu, GROUPS_OF_8, tokens=[5]) > 0.5
    assert ran(MULTI_TOKEN)


@pytest.mark.parametrize("size", [REACH, REACH + BLOCK_BYTES, 9 << 30])
def test_the_last_blocks_of_a_large_cache(aiter, gpu, ran, size):
    assert error(aiter, gpu, within=cache_of(size)) <= cases.TOLERANCE[BF16]
    assert ran(ASSEMBLY) == (size <= REACH)


def test_unguarded_the_assembly_is_wrong_past_its_reach(aiter, gpu, ran, monkeypatch):
    monkeypatch.setattr(layout, "largest_span", lambda: math.inf)
    assert error(aiter, gpu, within=cache_of(REACH + 100 * BLOCK_BYTES)) > 0.5
    assert ran(ASSEMBLY)


def test_nan_in_block_0_reaches_no_row(aiter, gpu, ran):
    cache = cache_of(1 << 25)
    cache.keys[0] = cache.values[0] = torch.nan
    assert error(aiter, gpu, within=cache) <= cases.TOLERANCE[BF16]
    assert ran(ASSEMBLY)


def test_unguarded_nan_in_unused_slots_reaches_the_result(aiter, gpu, monkeypatch):
    def only_lengths(cache, step, pack, safe_lens):
        safe_lens.copy_(step.seq_lens[: step.sequences])

    monkeypatch.setattr(attention, "scrub_unused", only_lengths)
    assert error(aiter, gpu) > 1e30
