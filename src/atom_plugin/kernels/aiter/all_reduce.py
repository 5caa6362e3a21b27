"""The all-reduce, the residual's add and the RMS norm in one kernel, over the host's buffers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.verify.measure import excess, normal

# The limits of its one-stage kernel. vLLM finds the two-stage one slower than the ops apart.
_MOST_TOKENS, _PACK_BYTES, _MOST_PACKS = 80, 16, 1024
_BYTES_BELOW = {2: 2 << 20, 4: 256 << 10, 8: 128 << 10}  # by the number of ranks


class AiterAllReduceNorm:
    """Every rank must make one at the same point, since that runs it.

    `communicator` is AITER's CustomAllreduce, and `all_reduce` is the host's plain sum.
    """

    def __init__(
        self, communicator: Any, all_reduce: Callable[[Tensor], Tensor], like: Tensor
    ) -> None:
        """`like` is one row of hidden states."""
        self._communicator, ranks = communicator, communicator.world_size
        if ranks not in _BYTES_BELOW or (ranks > 2 and not communicator.fully_connected):
            raise Unsupported("it needs 2, 4 or 8 GPUs, each linked to every other")
        packs, rest = divmod(like.nbytes, _PACK_BYTES)
        if like.element_size() != 2 or rest or packs > _MOST_PACKS:
            raise Unsupported(f"it takes no rows of {like.numel()} in {like.dtype}")
        self.most_tokens = min(_MOST_TOKENS, (_BYTES_BELOW[ranks] - 1) // like.nbytes)
        fault = self._fault(all_reduce, like)
        # A rank that chose otherwise than the rest would wait for them for ever.
        if all_reduce(torch.full_like(like, float(fault is not None))).any():
            raise Unsupported(f"it failed its self-check: {fault or 'on another rank'}")

    def takes(self, x: Tensor) -> bool:
        return 0 < len(x) <= self.most_tokens

    def __call__(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._communicator.custom_fused_ar_rms(x, residual, weight, eps, use_1stage=True)

    def _fault(self, all_reduce: Callable[[Tensor], Tensor], like: Tensor) -> str | None:
        with torch.device("cpu"):
            parts = normal(like.dtype, 3, self.most_tokens, like.numel()).to(like.device)
        x, residual, weight = parts[0].roll(self._communicator.rank, 1), parts[1], parts[2, 0]
        total = all_reduce(x.clone()).float() + residual
        wanted = F.rms_norm(total, weight.shape, weight.float(), 1e-6), total
        try:
            normed, summed = self(x, residual, weight, 1e-6)
        except (TypeError, RuntimeError) as error:  # another signature, or no kernel of this size
            return f"it raised {type(error).__name__}: {error}"
        worst = excess([normed, summed], [each.cpu() for each in wanted], like.dtype)
        return None if worst <= 1 else f"its error is {worst:.3g} times what is allowed"
