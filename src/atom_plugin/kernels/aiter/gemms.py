"""AITER's quantised GEMMs. Each takes the input's codes, and writes into a dense `out`.

AITER's own entry points mostly make their result, which we would have to copy. So where they do,
we look up the tuned kernel as they would, and call that.
"""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.quantised import BLOCK
from atom_plugin.kernels.aiter.shuffle import shuffled_scales, shuffled_weight
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton.quantiser import Codes, ScaleLayout
from atom_plugin.quantised import Element, Quantised


class Gemm(ABC):
    scale_layout = ScaleLayout.BY_ROW
    row_multiple = 1  # `out` must be padded to it

    @abstractmethod
    def __call__(self, out: Tensor, x: Codes) -> None: ...


def best_gemm(weight: Quantised, native: Codes, arch: str) -> Gemm:
    """`native` is the weight in the hardware's format."""
    with contextlib.suppress(Unsupported):
        if weight.element is Element.FP4:
            return ShuffledFp4Gemm(native, weight.dtype)
        if weight.element is Element.FP8:
            return ShuffledBlockGemm(native, arch) if weight.group else ShuffledChannelGemm(native)
    return UnshuffledGemm(weight, native)


class UnshuffledGemm(Gemm):
    """AITER's Triton kernels, which take any shape."""

    def __init__(self, weight: Quantised, native: Codes) -> None:
        self._weight, self._is_fp4 = native, weight.element is Element.FP4
        call = dense_calls.BLOCK_GEMM if weight.group else dense_calls.CHANNEL_GEMM
        self._gemm = (dense_calls.MXFP4_GEMM if self._is_fp4 else call).find()

    def __call__(self, out: Tensor, x: Codes) -> None:
        if self._is_fp4:
            scales = {"x_scales": x.scales, "w_scales": self._weight.scales}
        else:
            scales = {"x_scale": x.scales, "w_scale": self._weight.scales}
        self._gemm(x=x.codes, w=self._weight.codes, dtype=out.dtype, y=out, **scales)


class ShuffledChannelGemm(Gemm):
    """FP8, with a scale for each token and for each output."""

    def __init__(self, native: Codes) -> None:
        outputs, inputs = native.codes.shape
        # The tiles of its untuned kernels are wider where they are shallower.
        _require_tiles(native, 64 if inputs >= 1536 else 128 if inputs >= 512 else 256, 128)
        self._shape = {"N": outputs, "K": inputs, "q_dtype_w": native.codes.dtype}
        self._ck = dense_calls.SHUFFLED_CHANNEL_CK.find()
        self._tuned: Any = None
        with contextlib.suppress(Unsupported):  # PyPI's release has only CK's, which tunes itself
            self._cktile = dense_calls.SHUFFLED_CHANNEL_CKTILE.find()
            self._flydsl = dense_calls.SHUFFLED_CHANNEL_FLYDSL.find()
            self._has_flydsl = dense_calls.HAS_FLYDSL.find()
            self._ck = dense_calls.SHUFFLED_CHANNEL_SPLIT_CK.find()
            self._tuned = dense_calls.CHANNEL_TUNING.find()
        self._weight = {"WQ": shuffled_weight(native.codes), "w_scale": native.scales}

    def __call__(self, out: Tensor, x: Codes) -> None:
        operands = {"XQ": x.codes, "x_scale": x.scales, **self._weight}
        tuned = self._tuned and self._tuned(M=len(out), **self._shape)
        library = tuned["libtype"] if tuned else None
        if library == "ck":
            self._ck(**operands, Out=out, splitK=int(tuned["splitK"]))
        elif library == "cktile":
            self._cktile(**operands, out=out, splitK=int(tuned["splitK"]))
        elif library == "flydsl" and self._has_flydsl():
            self._flydsl(**operands, Out=out, config=tuned)
        else:
            self._ck(**operands, Out=out)


class ShuffledBlockGemm(Gemm):
    """FP8, with a scale for each 128 inputs of a token, and for each 128 by 128 weights."""

    scale_layout = ScaleLayout.BY_GROUP

    def __init__(self, native: Codes, arch: str) -> None:
        _require_tiles(native, 64, BLOCK)
        if arch == "gfx950" and torch.version.hip and _rocm_version() < (7, 2):
            # https://github.com/sgl-project/sglang/issues/23319
            raise Unsupported("ROCm before 7.2 compiles it wrongly")
        scales = native.scales[::BLOCK].contiguous()
        spread = scales.repeat_interleave(BLOCK, dim=0)[: len(native.scales)]
        if not scales.is_meta and not torch.equal(spread, native.scales):
            raise Unsupported(f"its outputs share their scales in blocks of {BLOCK}")
        try:
            self._gemm, self._is_ck = dense_calls.SHUFFLED_BLOCK_GEMM.find(), False
        except Unsupported:  # PyPI's release makes its own result, and only ever calls this
            self._gemm, self._is_ck = dense_calls.SHUFFLED_BLOCK_CK.find(), True
        self._weight = {"WQ": shuffled_weight(native.codes), "w_scale": scales}

    def __call__(self, out: Tensor, x: Codes) -> None:
        result = {"Out": out} if self._is_ck else {"out": out, "dtype": out.dtype}
        self._gemm(XQ=x.codes, x_scale=x.scales, **self._weight, **result)


class ShuffledFp4Gemm(Gemm):
    scale_layout = ScaleLayout.TILED
    row_multiple = 32

    def __init__(self, native: Codes, dtype: torch.dtype) -> None:
        if dtype != torch.bfloat16:
            raise Unsupported("its assembly gives only bf16")
        _require_tiles(native, 32, 128)  # 256 inputs, and so whole tiles of scales
        self._shape = {"N": len(native.codes), "K": native.codes.shape[1] * 2}
        self._tuned = dense_calls.FP4_TUNING.find()
        self._assembly = dense_calls.FP4_ASSEMBLY.find()
        try:
            self._ck, self._ck_is_named = dense_calls.FP4_NAMED_CK.find(), True
        except Unsupported:  # in PyPI's release it finds the tuned kernel itself
            self._ck, self._ck_is_named = dense_calls.FP4_CK.find(), False
        self._codes = shuffled_weight(native.codes).view(torch.float4_e2m1fn_x2)
        self._scales = shuffled_scales(native.scales)

    def __call__(self, out: Tensor, x: Codes) -> None:
        codes, scales = x.codes.view(self._codes.dtype), x.scales.view(self._scales.dtype)
        tuned = self._tuned(M=len(codes), **self._shape) or {"kernelName": "", "splitK": 0}
        name, splits = tuned["kernelName"], int(tuned["splitK"])
        if name and "_ZN" not in name:  # the assembly's names are mangled
            named = {"kernelName": name} if self._ck_is_named else {}
            operands = {"XQ": codes, "WQ": self._codes, "x_scale": scales, "w_scale": self._scales}
            self._ck(**operands, Out=out, splitK=splits, **named)
        else:
            operands = {"A": codes, "B": self._codes, "A_scale": scales, "B_scale": self._scales}
            self._assembly(**operands, out=out, kernelName=name, log2_k_split=splits)


def _require_tiles(native: Codes, outputs: int, depth: int) -> None:
    """`depth` is in bytes."""
    rows, size = native.codes.shape
    if rows % outputs or size % depth or size < 2 * depth:  # its pipelines load a tile ahead
        raise Unsupported(f"it takes two or more tiles of {outputs} outputs by {depth} bytes")


def _rocm_version() -> tuple[int, ...]:
    return tuple(map(int, str(torch.version.hip).split(".")[:2]))
