"""Linear layers on AITER's GEMMs."""

from abc import ABC, abstractmethod

from torch import Tensor

from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.gemms import best_gemm
from atom_plugin.kernels.aiter.quantised import in_hardware_format
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Projection, Unsupported
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.triton.quantiser import Codes, Quantiser
from atom_plugin.quantised import Quantised


class AiterLinear(ABC):
    outputs: int
    quantiser: Quantiser | None = None

    @abstractmethod
    def __call__(self, out: Tensor, x: Tensor) -> None: ...

    @abstractmethod
    def product(self, x: Tensor) -> Tensor:
        """The result as a new, dense tensor, for at least one token."""


def linear_for(projection: Projection, gpu: Gpu) -> AiterLinear:
    if projection.scale != 1:
        raise Unsupported("its GEMM does not scale its output")
    bias = None if projection.bias is None else projection.bias.to(gpu.device)
    if isinstance(projection.weight, Quantised):
        return QuantisedLinear(projection.weight, bias, gpu)
    return PlainLinear(projection.weight.to(gpu.device).contiguous(), bias, gpu)


class PlainLinear(AiterLinear):
    """AITER picks among assembly, FlyDSL, skinny and hipBLASLt kernels by shape."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gpu: Gpu) -> None:
        self._weight, self._bias, self.outputs = weight, bias, len(weight)
        self._gemm, self._tuned = dense_calls.GEMM.find(), dense_calls.GEMM_TUNING.find()
        self._torchs = TritonBackend(gpu).linear(Projection(weight, bias))

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if not len(x):
            return
        (outputs, inputs), dtype = self._weight.shape, str(x.dtype)
        has_bias = self._bias is not None
        tuned = self._tuned(M=len(x), N=outputs, K=inputs, bias=has_bias, dtype=dtype, otype=dtype)
        if tuned.get("libtype", "torch") == "torch":  # which we can call with no copy after it
            self._torchs(out, x)
        else:
            out.copy_(self.product(x))

    def product(self, x: Tensor) -> Tensor:
        return self._gemm(A=x.contiguous(), B=self._weight, bias=self._bias, otype=x.dtype)


class QuantisedLinear(AiterLinear):
    quantiser: Quantiser

    def __init__(self, weight: Quantised, bias: Tensor | None, gpu: Gpu) -> None:
        native = Codes(*in_hardware_format(weight, gpu))
        if weight.group and (weight.input_scales is not None or weight.shape[1] % weight.group):
            raise Unsupported("its grouped products take whole groups, with dynamic scales")
        self._gemm = best_gemm(weight, native, gpu.arch)
        self._bias, self.outputs = bias, len(weight)
        static = None if weight.input_scale is None else weight.input_scale.to(gpu.device)
        assert weight.input_quant
        layout = self._gemm.scale_layout
        self.quantiser = Quantiser(weight.input_quant, native.codes.dtype, layout, static)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if not len(x):
            return
        if out.is_contiguous() and not len(x) % self._gemm.row_multiple:
            self._multiply(out, x)
        else:
            out.copy_(self.product(x))

    def product(self, x: Tensor) -> Tensor:
        padded = x.new_empty((len(x) + -len(x) % self._gemm.row_multiple, self.outputs))
        self._multiply(padded, x)
        return padded[: len(x)]

    def _multiply(self, out: Tensor, x: Tensor) -> None:
        self._gemm(out, self.quantiser(x))
        if self._bias is not None:
            out.add_(self._bias)


class SiluGated:
    """`both` gives the gate, and then what it gates."""

    def __init__(self, both: AiterLinear) -> None:
        self._both, self.quantiser, self.outputs = both, both.quantiser, both.outputs // 2
        self._silu_gate = dense_calls.SILU_GATE.find()

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if len(x):
            dense = out.contiguous()
            self._silu_gate(out=dense, input=self._both.product(x))
            out.copy_(dense)  # nothing, when they are one tensor
