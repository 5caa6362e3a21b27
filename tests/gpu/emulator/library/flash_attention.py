"""AITER's `fmha_v3_varlen_fwd`, as far as we use it, over flash_attention.cpp."""

import ctypes
from pathlib import Path

import torch

from tests.gpu.emulator.library import launchers, release

NAME = "fmha_v3_varlen_fwd"


class _Operand(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("sizes_and_strides", ctypes.c_int * 5))


def call(gpu, q, k, v, out, cu_seqlens_q, cu_seqlens_k, return_softmax_lse, **options):
    operands, starts = [q, k, v, out], [cu_seqlens_q, cu_seqlens_k]
    assert all(each.dtype == torch.bfloat16 and each.stride(2) == 1 for each in operands)
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in starts)
    log_masses = torch.full((q.shape[1], len(q)) if return_softmax_lse else (0,), torch.nan)
    sources = [release.NATIVE / "csrc/cpp_itfs/mha_fwd.cu", Path(__file__).with_suffix(".cpp")]
    with launchers.launching(gpu, [*operands, *starts, log_masses]):
        launch = ctypes.CDLL(launchers.build(NAME, ["fmha_v3_fwd"], sources)).flash_attention
        launch.restype = ctypes.c_bool
        has_kernel = launch(
            *(_Operand(x.data_ptr(), (*x.shape, *x.stride()[:2])) for x in operands),
            *(ctypes.c_void_p(each.data_ptr()) for each in (log_masses, *starts)),
            len(cu_seqlens_q) - 1,
            ctypes.c_float(options["softmax_scale"]),
            options["is_causal"],
            options["how_v3_bf16_cvt"],
        )
    assert has_kernel
    return out, log_masses, torch.empty(0), torch.empty(2, dtype=torch.int64)
