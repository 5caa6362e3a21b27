"""The launchers of PyPI's AITER 0.1.7, after its C++, which needs a ROCm build of torch."""

import functools
import math
import struct

import torch

from tests.gpu.emulator.library import release
from tests.gpu.emulator.machine.kernel import Kernel

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@functools.cache
def _kernel(arch, folder, name):
    binary = (release.NATIVE / "hsa" / arch / folder / f"{name}.co").read_bytes()
    return Kernel(arch, binary, f"_ZN5aiter{len(name)}{name}E")


def _launch(kernel, grid, *arguments):
    """Each argument takes 16 bytes."""

    def packed(value):
        if isinstance(value, torch.Tensor):
            return struct.pack("<Q8x", value.data_ptr())
        return struct.pack("<f12x" if isinstance(value, float) else "<I12x", value or 0)

    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    kernel.launch(grid, [256, 1, 1], b"".join(map(packed, arguments)), tensors, is_assembly=True)


def _stride(tensor, axis):
    return tensor.stride(axis) * tensor.itemsize


def _paged(gpu, Q, K, V, block_tables, context_lens, block_tables_stride0, out_, **rest):
    assert K.size(3) == 16 and rest["high_precision"] == 1
    kv_heads, group = K.size(1), Q.size(1) // K.size(1)
    kind = "noquant_gqa{}_1tg" if K.dtype == Q.dtype else "pertokenFp8_gqa{}_2tg"
    name = f"pa_{_NAMES[Q.dtype]}_{kind.format(-(-group // 8) * 8)}_4w"
    if rest["qo_indptr"] is not None and rest["max_qlen"] > 1:
        name += "_mtp_msk1"
    _launch(
        _kernel(gpu.arch, "pa", name),
        [kv_heads, len(context_lens), 1],
        *(out_, Q, K, V, block_tables, context_lens, rest["K_QScale"], rest["V_QScale"]),
        math.log2(math.e) / Q.size(2) ** 0.5,
        *(block_tables_stride0, kv_heads, _stride(Q, 0), _stride(K, 0), _stride(K, 1), group),
        rest["qo_indptr"],
    )
    return out_


def _latent_kernel(dtype, heads, width):
    if dtype != torch.bfloat16:
        assert heads == 128 or width <= 4
        for_16 = f"mla_a8w8_qh16_qseqlen{width if width <= 2 else 4}_gqaratio16"
        return {16: for_16, 128: "mla_a8w8_qh128_m32x4_n16x2_msk1"}[heads]
    if heads == 16 and width > 1:
        return f"mla_a16w16_qh16_m{16 if width <= 4 else 32}x4_n16x1_coex0_mask1"
    return f"mla_dec_stage1_bf16_a16w16_subQ{heads}_mqa{heads}"


def _latent(gpu, Q, KV, qo_indptr, splitData, splitLse, output, q_scale, kv_scale, **rest):
    assert Q.is_contiguous() and KV.shape[2:] == (1, Q.size(2)) and Q.dtype == KV.dtype
    assert rest["num_kv_splits_indptr"] is not None
    heads, splits, width = Q.size(1), splitData.size(1), rest["max_seqlen_q"]
    _launch(
        _kernel(gpu.arch, "mla", _latent_kernel(Q.dtype, heads, width)),
        [-(-heads * width // 128), len(qo_indptr) - 1, splits],
        *(splitData, splitLse, Q, KV),
        *(rest[name] for name in ("kv_indptr", "kv_page_indices", "kv_last_page_lens")),
        *(rest["softmax_scale"], heads * width, splits, _stride(Q, 0) * width, _stride(KV, 0)),
        int(math.log2(KV.size(1))),
        *(qo_indptr, rest["num_kv_splits_indptr"], output, q_scale, kv_scale, splits),
    )


LAUNCHERS = {"pa_fwd_asm": _paged, "mla_decode_stage1_asm_fwd": _latent}
