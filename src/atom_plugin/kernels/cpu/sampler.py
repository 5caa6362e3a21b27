"""Sampling on the `cpu` back end."""

import torch
from torch import Tensor

from atom_plugin.contract import Sampling
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library

_SAMPLING_DTYPES = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], torch.float32),
    **dict.fromkeys(["top_k", "seeds", "positions"], torch.int64),
}


class Sampler:
    def __init__(self, library: Library) -> None:
        self._library = library

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(logits.shape)
        count, width = logits.shape
        self._library.call(
            abi.LogSoftmax(
                rows=count,
                width=width,
                logits=abi.rows("logits", logits, torch.float32, count, width),
                out=abi.rows("out", out, torch.float32, count, width),
            )
        )
        return out

    def sample(self, logits: Tensor, sampling: Sampling, kept: Tensor | None = None) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int64)
        columns = {
            name: getattr(sampling, name).to(dtype).contiguous()
            for name, dtype in _SAMPLING_DTYPES.items()
        }
        converted = Sampling(**columns, top_p_of_whole=sampling.top_p_of_whole)
        self.sample_into(tokens, logits, converted, kept)
        return tokens

    def sample_into(
        self, tokens: Tensor, logits: Tensor, sampling: Sampling, kept: Tensor | None = None
    ) -> None:
        """It can be recorded, since it converts nothing: integers are int64, and the rest fp32."""
        count, width = logits.shape
        self._library.call(
            abi.Sample(
                rows=count,
                width=width,
                top_p_of_whole=sampling.top_p_of_whole,
                logits=abi.rows("logits", logits, torch.float32, count, width),
                kept=abi.rows("kept", kept, torch.float32, count, width),
                tokens=abi.pointer("tokens", tokens, torch.int64, count),
                **{
                    name: abi.pointer(name, getattr(sampling, name), dtype, count)
                    for name, dtype in _SAMPLING_DTYPES.items()
                },
            )
        )
