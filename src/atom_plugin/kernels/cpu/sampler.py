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
        count, width = logits.shape
        tokens = torch.empty(count, dtype=torch.int64)
        columns = {
            name: getattr(sampling, name).to(dtype).contiguous()
            for name, dtype in _SAMPLING_DTYPES.items()
        }
        self._library.call(
            abi.Sample(
                rows=count,
                width=width,
                top_p_of_whole=sampling.top_p_of_whole,
                logits=abi.rows("logits", logits, torch.float32, count, width),
                kept=abi.rows("kept", kept, torch.float32, count, width),
                tokens=tokens.data_ptr(),
                **{name: abi.pointer(name, x, x.dtype, count) for name, x in columns.items()},
            )
        )
        return tokens
