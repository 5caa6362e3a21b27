"""The RMS norm as a layer, which a GPU fuses with the op before or after it."""

from torch import Tensor

from atom_plugin.kernels.interface import Backend, Linear


class RmsNorm:
    def __init__(self, backend: Backend, weight: Tensor, eps: float, weight_offset: float) -> None:
        self.weight, self.eps = weight.to(backend.device), eps
        self.is_plain = not weight_offset  # which is all that fused kernels take
        self._backend = backend
        self._op = backend.norm(self.weight, eps, weight_offset=weight_offset)

    def feeds(self, linear: Linear | None) -> None:
        """Says that `linear` always reads the whole result, before anything changes it."""
        if linear and self.is_plain:
            self._op = self._backend.quantising_norm(linear, self.weight, self.eps)

    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        self._op(out, x, residual)
