"""The `cpu` back end's copy, add, scale and gate. In torch, each would cut a replay in two."""

import torch
from torch import Tensor

from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.plan import step_of
from atom_plugin.kernels.interface import Plan


def copy(out: Tensor, x: Tensor, adds: bool) -> abi.Copy:
    """Both are [tokens, features], or [tokens, heads, features]."""
    dtype = abi.supported(out.dtype)
    if out.dim() == 2:
        out, x = out[:, None], x[:, None]
    tokens, heads, width = out.shape
    return abi.Copy(
        dtype=abi.DTYPES[dtype],
        tokens=tokens,
        heads=heads,
        width=width,
        adds=adds,
        x=abi.Rows(abi.pointer("x", x, dtype, *out.shape), x.stride(0) * x.itemsize),
        out=abi.Rows(abi.pointer("out", out, dtype, *out.shape), out.stride(0) * out.itemsize),
        x_step=x.stride(1) * x.itemsize,
        out_step=out.stride(1) * out.itemsize,
    )


def scale_by_position(x: Tensor, scales: Tensor, plan: Plan) -> abi.ScaleByPosition:
    dtype, (tokens, width) = abi.supported(x.dtype), x.shape
    return abi.ScaleByPosition(
        dtype=abi.DTYPES[dtype],
        tokens=tokens,
        width=width,
        positions=len(scales),
        x=abi.rows("x", x, dtype, tokens, width),
        scales=abi.rows("scales", scales, torch.float32, len(scales), 1),
        step=step_of(plan),
    )


def sigmoid_gate(x: Tensor, gate: Tensor) -> abi.SigmoidGate:
    dtype, (tokens, width) = abi.supported(x.dtype), x.shape
    gates = 1 if gate.shape[1] == 1 else width
    return abi.SigmoidGate(
        dtype=abi.DTYPES[dtype],
        tokens=tokens,
        width=width,
        gates=gates,
        x=abi.rows("x", x, dtype, tokens, width),
        gate=abi.rows("gate", gate, dtype, tokens, gates),
    )
