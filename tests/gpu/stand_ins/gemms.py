"""AITER's GEMMs on shuffled weights. Like its kernels, these read memory and ignore strides."""

import torch

from atom_plugin.kernels.aiter.calls import dense as dense_calls
from tests.gpu.stand_ins import require_dense_16_bit
from tests.gpu.stand_ins.shuffle import unshuffled_scales, unshuffled_weight

TUNED = {}  # by M: the row of AITER's table, which a test may add
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fp8_operands(XQ, WQ, x_scale, w_scale, out):
    require_dense_16_bit(out)
    assert XQ.dtype == WQ.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    assert x_scale.dtype == w_scale.dtype == torch.float32 and out.shape == (len(XQ), len(WQ))
    assert x_scale.is_contiguous() and w_scale.is_contiguous()
    return XQ.float(), unshuffled_weight(WQ).float()


def _channel_ck(XQ, WQ, x_scale, w_scale, Out, splitK=0):
    x, weight = _fp8_operands(XQ, WQ, x_scale, w_scale, Out)
    assert x.shape[1] >= 192 and x.shape[1] % 64 == 0
    return Out.copy_(x @ weight.T * x_scale.view(len(x), 1) * w_scale.view(len(weight)))


def _channel_cktile(XQ, WQ, x_scale, w_scale, out, splitK=0):
    return _channel_ck(XQ, WQ, x_scale, w_scale, out)


def _channel_flydsl(XQ, WQ, x_scale, w_scale, Out, config):
    assert config["libtype"] == "flydsl"
    return _channel_ck(XQ, WQ, x_scale, w_scale, Out)


def _block_ck(XQ, WQ, x_scale, w_scale, Out, kernelName=""):
    """The input's scales are read a block of inputs at a time, and the weight's by row."""
    x, weight = _fp8_operands(XQ, WQ, x_scale, w_scale, Out)
    assert len(weight) % 64 == 0 and w_scale.shape == (-(-len(weight) // 128), x.shape[1] // 128)
    x = x * x_scale.view(-1, len(x)).T.repeat_interleave(128, 1)
    spread = w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return Out.copy_(x @ (weight * spread[: len(weight)]).T)


def _block_gemm(XQ, WQ, x_scale, w_scale, dtype, out):
    assert out.dtype == dtype
    return _block_ck(XQ, WQ, x_scale, w_scale, out)


def _fp4_values(codes, scales):
    assert scales.dtype == torch.float8_e8m0fnu and len(scales) % 256 == 0
    codes = codes.view(torch.uint8).long()
    values = _E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    powers = unshuffled_scales(scales).view(scales.dtype)[: len(codes)].float()
    return values * powers.repeat_interleave(32, 1)


def _fp4_ck(XQ, WQ, x_scale, w_scale, Out, splitK=0, kernelName=""):
    require_dense_16_bit(Out)
    assert XQ.dtype == WQ.dtype == torch.float4_e2m1fn_x2 and XQ.is_contiguous()
    Out[: len(XQ)] = _fp4_values(XQ, x_scale) @ _fp4_values(unshuffled_weight(WQ), w_scale).T
    return Out


def _fp4_assembly(A, B, A_scale, B_scale, out, kernelName="", log2_k_split=None):
    assert out.dtype == torch.bfloat16 and len(out) % 32 == 0 and len(out) >= len(A)
    assert not kernelName or kernelName.startswith("_ZN")
    return _fp4_ck(A, B, A_scale, B_scale, out.fill_(torch.nan))


STAND_INS = {
    dense_calls.CHANNEL_TUNING: lambda M, N, K, q_dtype_w: TUNED.get(M),
    dense_calls.HAS_FLYDSL: lambda: True,
    dense_calls.SHUFFLED_CHANNEL_CK: _channel_ck,
    dense_calls.SHUFFLED_CHANNEL_CKTILE: _channel_cktile,
    dense_calls.SHUFFLED_CHANNEL_FLYDSL: _channel_flydsl,
    dense_calls.SHUFFLED_BLOCK_CK: _block_ck,
    dense_calls.SHUFFLED_BLOCK_GEMM: _block_gemm,
    dense_calls.FP4_TUNING: lambda M, N, K: TUNED.get(M),
    dense_calls.FP4_CK: _fp4_ck,
    dense_calls.FP4_ASSEMBLY: _fp4_assembly,
}
