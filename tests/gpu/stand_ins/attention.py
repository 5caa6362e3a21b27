import torch

from atom_plugin.kernels.aiter.calls import attention as attention_calls
from tests.gpu.stand_ins import require_dense_16_bit


def _decode(Q, K, V, block_tables, context_lens, block_tables_stride0, out_):
    """AITER documents K as [blocks, heads, D/x, block, x], V as [blocks, heads, block/x, D, x]."""
    require_dense_16_bit(Q, out_, K[0, 0], V[0, 0])
    assert K.shape[2:] == (16, 16, 8) and V.shape[2:] == (2, 128, 8)
    assert K.stride()[:2] == V.stride()[:2]  # it is given K's only
    assert block_tables.dtype == context_lens.dtype == torch.int32
    assert block_tables.stride() == (block_tables_stride0, 1)
    for row, length in enumerate(context_lens.tolist()):
        blocks = block_tables[row, : -(-length // 16)]
        keys = K[blocks].permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)[:, :length].float()
        values = V[blocks].permute(1, 0, 2, 4, 3).flatten(1, 3)[:, :length].float()
        scores = Q[row].float().unflatten(0, (len(keys), -1)) @ keys.mT * 128**-0.5
        out_[row] = (scores.softmax(-1) @ values).flatten(0, 1)


def _latent_decode(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, **how):
    require_dense_16_bit(q, kv_buffer, o)
    assert all(
        x.dtype == torch.int32 for x in (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)
    )
    assert kv_buffer.shape[1:] == (1, 1, 576) and qo_indptr.tolist() == list(range(len(q) + 1))
    for row in range(len(q)):
        keys = kv_buffer[kv_indices[kv_indptr[row] : kv_indptr[row + 1]], 0, 0].float()
        o[row] = (q[row].float() @ keys.T * how["sm_scale"]).softmax(-1) @ keys[:, :512]


STAND_INS = {
    attention_calls.ASSEMBLY_DECODE: _decode,
    attention_calls.LATENT_DECODE: _latent_decode,
}
