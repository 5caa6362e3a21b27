import torch.nn.functional as F

from atom_plugin.kernels.aiter.calls import dense as dense_calls
from tests.gpu.stand_ins import require_dense_16_bit


def _add_norm(out, input, residual_in, residual_out, weight, epsilon):
    require_dense_16_bit(out, input, residual_in, residual_out, weight)
    total = input.float() + residual_in
    residual_out.copy_(total)
    out.copy_(F.rms_norm(total, weight.shape, weight.float(), epsilon))


def _gemm(A, B, bias, otype):
    require_dense_16_bit(A, B)
    return F.linear(A.float(), B.float(), None if bias is None else bias.float()).to(otype)


def _gemm_tuning(M, N, K, bias, dtype, otype):
    """With no tuned row, it has a skinny kernel for the smallest products."""
    assert dtype == otype in ("torch.bfloat16", "torch.float16") and isinstance(bias, bool)
    return {"libtype": "skinny" if M <= 8 and N <= 304 and K <= 5120 else "torch"}


def _silu_gate(out, input):
    require_dense_16_bit(out, input)
    gate, up = input.float().chunk(2, -1)
    out.copy_(F.silu(gate) * up)


STAND_INS = {
    dense_calls.ADD_NORM: _add_norm,
    dense_calls.GEMM: _gemm,
    dense_calls.GEMM_TUNING: _gemm_tuning,
    dense_calls.SILU_GATE: _silu_gate,
}
