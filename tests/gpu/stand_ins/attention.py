"""AITER's compiled attention, from its launchers' source and its assembly's machine code."""

import itertools

import torch
import torch.nn.functional as F

from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from tests.gpu.stand_ins import require_dense_16_bit

FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# By the size of an element and the number of heads. gfx950's newer FP8 kernel takes 128.
LATENT_TILES = {(2, 16): 64, (2, 128): 16, (1, 16): 128, (1, 128): 32}
# By the size of an element and `max_seqlen_q`, for 16 heads. FP8's is gfx942's.
MULTI_TOKEN_TILES = {(2, width): 16 for width in range(2, 9)} | {(1, 3): 32, (1, 4): 32}


def paged_reach():
    """In bytes. The newer kernels take a block's offset from v_mul_lo_u32."""
    return 2**32 if calls.is_at_least("0.1.20") else 2**31


def _decode(Q, K, V, block_tables, context_lens, block_tables_stride0, max_qlen, out_, qo_indptr):
    """AITER documents K as [blocks, heads, D/x, block, x], V as [blocks, heads, block/x, D, x].

    It takes 16 blocks at a time, with block 0 for any that a sequence lacks, and masks only scores.
    """
    require_dense_16_bit(Q, out_, K[0, 0], V[0, 0])
    assert K.shape[2:] == (16, 16, 8) and V.shape[2:] == (2, 128, 8)
    assert K.stride()[:2] == V.stride()[:2]  # it is given K's only
    assert block_tables.dtype == context_lens.dtype == torch.int32
    assert block_tables.stride() == (block_tables_stride0, 1)
    starts = range(len(context_lens) + 1)
    if qo_indptr is not None and max_qlen > 1:
        assert Q.shape[1] <= 8 * K.shape[1] and qo_indptr.diff().max() <= 4
        assert qo_indptr.dtype == torch.int32 and len(block_tables) == len(context_lens)
        starts = qo_indptr.tolist()
    spans = zip(itertools.pairwise(starts), context_lens.tolist(), strict=True)
    for sequence, ((first_row, end_row), length) in enumerate(spans):
        blocks = block_tables[sequence, : -(-length // 16)].long()
        blocks = F.pad(blocks, (0, -len(blocks) % 16 if length else 16))
        beyond = (blocks * K.stride(0) * 2 >= paged_reach()).view(-1, 1, 1, 1, 1)
        keys, values = (x[blocks].float().masked_fill(beyond, 0) for x in (K, V))
        keys = keys.permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)
        values = values.permute(1, 0, 2, 4, 3).flatten(1, 3)
        for row in range(first_row, end_row):
            scores = Q[row].float().unflatten(0, (len(keys), -1)) @ keys.mT * 128**-0.5
            scores[..., max(0, length - (end_row - 1 - row)) :] = -torch.inf
            out_[row] = (scores.softmax(-1) @ values).flatten(0, 1)


def _latent_decode(
    *,
    Q,
    KV,
    qo_indptr,
    kv_indptr,
    kv_page_indices,
    kv_last_page_lens,
    num_kv_splits_indptr,
    work_indptr,
    work_info_set,
    max_seqlen_q,
    softmax_scale,
    splitData,
    splitLse,
    output,
    q_scale,
    kv_scale,
    work_meta_data=None,
    page_size=1,
    nhead_kv=1,
    **older,
):
    """Splits take tiles of keys in turn, and one that gets none writes nothing.

    Slot 0 fills the last tile, and offsets into the cache wrap at 4 GiB. A multi-token kernel uses
    no more splits than the first token has tiles, so every token has keys in each.
    """
    (rows, heads, _), splits, in_fp8 = Q.shape, splitData.shape[1], Q.dtype in FP8
    if max_seqlen_q == 1:
        tile = LATENT_TILES[Q.element_size(), heads]
        assert qo_indptr.tolist() == list(range(rows + 1))
    else:
        tile = MULTI_TOKEN_TILES[Q.element_size(), max_seqlen_q]
        assert heads == 16 and qo_indptr.diff().max() <= max_seqlen_q
    assert Q.dtype == KV.dtype and (in_fp8 or Q.dtype == torch.bfloat16)
    assert all(x.is_contiguous() for x in (Q, KV, splitData, splitLse, output))
    indices = qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens, num_kv_splits_indptr
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in indices)
    assert KV.shape[1:] == (page_size, nhead_kv, 576) == (1, 1, 576)
    assert kv_last_page_lens.tolist() == [1] * (len(qo_indptr) - 1)
    assert num_kv_splits_indptr.tolist() == list(range(0, len(qo_indptr) * splits, splits))
    assert splitData.shape == (rows, splits, heads, 512) and splitLse.dtype == torch.float32
    is_final = splits == 1 and (in_fp8 or heads == 128 or max_seqlen_q > 1)
    assert splitData.dtype == (torch.bfloat16 if is_final else torch.float32)
    q_gain, kv_gain = (q_scale.item(), kv_scale.item()) if in_fp8 else (1, 1)
    width, memory = 576 * KV.element_size(), KV.view(torch.uint8).flatten()
    spans = (itertools.pairwise(x.tolist()) for x in (qo_indptr, kv_indptr))
    for (first_row, end_row), (start, end) in zip(*spans, strict=True):
        slots = F.pad(kv_page_indices[start:end].long(), (0, (start - end) % tile))
        keys = memory.unfold(0, width, 1)[slots * width % 2**32].view(KV.dtype).float() * kv_gain
        first_tokens_keys = end - start - (end_row - 1 - first_row)
        used = min(splits, max(1, -(-first_tokens_keys // tile)))
        for row, split in itertools.product(range(first_row, end_row), range(used)):
            scores = Q[row].float() * q_gain @ keys.T * softmax_scale
            scores[:, max(0, end - start - (end_row - 1 - row)) :] = -torch.inf
            own = torch.arange(len(slots)) // tile % used == split
            weights = (scores[:, own] - scores[:, own].amax(1, keepdim=True)).exp()
            total = weights.to(Q.dtype).float() @ keys[own, :512]
            splitData[row, split] = total / weights.sum(1, keepdim=True)
            splitLse[row, split] = scores[:, own].logsumexp(1, keepdim=True)


def _flash(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    return_lse,
    out,
):
    """Its causal mask is aligned to the last key, and its log masses are [heads, tokens]."""
    assert all(x.element_size() == 2 and x.stride(2) == 1 for x in (q, k, v, out))
    assert out.shape == (*q.shape[:2], v.shape[2]) and k.shape[1:] == q.shape[1:]
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    log_masses = torch.empty(q.shape[1], len(q))
    spans = (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
    for own_queries, own_keys in zip(*spans, strict=True):
        rows, keys = slice(*own_queries), slice(*own_keys)
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[keys].float()) * softmax_scale
        if causal:
            later = torch.ones_like(scores, dtype=bool).triu(len(k[keys]) - len(q[rows]) + 1)
            scores.masked_fill_(later, -torch.inf)
        weights = scores.softmax(-1).to(v.dtype).float()
        out[rows] = torch.einsum("hqk,khd->qhd", weights, v[keys].float())
        log_masses[:, rows] = scores.logsumexp(-1)
    return (out, log_masses) if return_lse else out


def _top_k(logits, next_n, seqLens, indices, numRows, stride0, stride1, k, stable):
    """It orders scores by their bits, and never reads a row that it keeps whole."""
    assert stable and next_n == stride1 == 1 and logits.stride() == (stride0, 1)
    assert logits.dtype == torch.float32 and seqLens.dtype == indices.dtype == torch.int32
    assert indices.is_contiguous() and indices.shape == (numRows, k)
    indices.fill_(-1)
    for row, length in enumerate(seqLens[:numRows].tolist()):
        best = torch.arange(length)
        if length > k:
            bits = logits[row, :length].view(torch.int32).long() & 0xFFFFFFFF
            ranks = torch.where(bits >> 31 == 1, bits, bits ^ 0x7FFFFFFF)
            best = ranks.argsort(stable=True)[:k].sort().values
        indices[row, : len(best)] = best


STAND_INS = {
    attention_calls.ASSEMBLY_DECODE: _decode,
    attention_calls.LATENT_DECODE: _latent_decode,
    attention_calls.FLASH_ATTENTION: _flash,
    attention_calls.TOP_K: _top_k,
}
