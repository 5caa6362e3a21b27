"""AITER's CustomAllreduce, between threads."""

import torch
import torch.nn.functional as F

from tests.gpu.stand_ins import require_dense_16_bit


class CustomAllreduce:
    def __init__(self, ranks):
        self._ranks, self.rank, self.world_size = ranks, ranks.rank, ranks.size
        self.fully_connected, self.disabled, self.tokens = True, False, []

    def custom_fused_ar_rms(self, input, residual_inp, weight, eps, use_1stage):
        require_dense_16_bit(input, residual_inp, weight)
        assert use_1stage and len(input) <= 80 and input.shape[1] % 8 == 0
        self.tokens.append(len(input))
        total = self._ranks.all_gather(input[:, None]).float().sum(1).to(input.dtype)
        total = total.float() + residual_inp
        normed = F.rms_norm(total, weight.shape, weight.float(), eps)
        return normed.to(input.dtype), total.to(input.dtype)


class WithoutKernel(CustomAllreduce):
    """Before 0.1.12 it launched nothing for most widths, and said nothing."""

    def custom_fused_ar_rms(self, *arguments, **keywords):
        results = super().custom_fused_ar_rms(*arguments, **keywords)
        return tuple(map(torch.zeros_like, results))


class OfPypi(CustomAllreduce):
    def custom_fused_ar_rms(self, input, residual_inp, weight, eps):
        raise AssertionError("it cannot be told to use one stage")
