"""The `cpu` back end's low-rank updates. A slot takes memory only as far as it has been written."""

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.contract import LowRank
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.interface import LoraSpec, Unsupported


class Lora:
    def __init__(self, library: Library, spec: LoraSpec) -> None:
        if spec.rank > abi.MAX_LORA_RANK:
            raise Unsupported(
                f"the cpu back end takes adapters of rank {abi.MAX_LORA_RANK} or less"
            )
        self._library, self._spec = library, spec
        sizes = spec.rank, spec.outputs, spec.inputs
        rank, outputs, inputs = (size + -size % abi.PANEL for size in sizes)
        self._a = torch.empty(spec.slots, rank * inputs, dtype=spec.dtype)
        self._b = torch.empty(spec.slots, rank * outputs, dtype=spec.dtype)
        self._ranks = torch.zeros(spec.slots, dtype=torch.int32)
        self._scales = torch.zeros(spec.slots, dtype=torch.float32)
        self._arguments = abi.Lora(
            dtype=abi.DTYPES[abi.supported(spec.dtype)],
            inputs=spec.inputs,
            outputs=spec.outputs,
            slots=spec.slots,
            a=abi.rows("a", self._a, spec.dtype, *self._a.shape),
            b=abi.rows("b", self._b, spec.dtype, *self._b.shape),
            ranks=self._ranks.data_ptr(),
            scales=self._scales.data_ptr(),
        )

    def load(self, slot: int, update: LowRank | None) -> None:
        self._ranks[slot] = 0
        if update:
            self._spec.check(update)
            for memory, matrix in ((self._a, update.a), (self._b, update.b)):
                panels = _in_panels(matrix, 2 if memory.dtype == torch.bfloat16 else 1)
                memory[slot, : len(panels)] = panels
            self._ranks[slot], self._scales[slot] = len(update.a), update.scale

    def __call__(self, out: Tensor, x: Tensor, token_slots: Tensor) -> None:
        spec, call = self._spec, abi.Lora.from_buffer_copy(self._arguments)
        call.tokens = tokens = x.shape[0]
        call.token_slots = abi.pointer("token_slots", token_slots, torch.int32, tokens)
        call.x = abi.rows("x", x, spec.dtype, tokens, spec.inputs)
        call.out = abi.rows("out", out, spec.dtype, tokens, spec.outputs)
        self._library.call(call)


def _in_panels(matrix: Tensor, pair: int) -> Tensor:
    """[outputs, inputs] as [panels, inputs / pair, PANEL, pair], flattened."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % pair, 0, -len(matrix) % abi.PANEL))
    return padded.unflatten(1, (-1, pair)).unflatten(0, (-1, abi.PANEL)).transpose(1, 2).flatten()
