"""The Triton back end's low-rank updates, on the reference's tensors."""

from torch import Tensor
from triton import cdiv

from atom_plugin.kernels.reference.lora import Lora
from atom_plugin.kernels.triton import lora_kernels

_TILE = {"ROWS": 16, "RANKS": 16, "COLUMNS": 128}


class TritonLora(Lora):
    def __call__(self, out: Tensor, x: Tensor, token_slots: Tensor) -> None:
        spec, tokens = self.spec, len(x)
        shrunk, blocks = x.new_empty((tokens, spec.rank)), cdiv(tokens, _TILE["ROWS"])
        step, sizes = (token_slots, self.ranks, tokens), {"RANK": spec.rank, **_TILE}
        lora_kernels.shrink[blocks, spec.slots, cdiv(spec.rank, _TILE["RANKS"])](
            shrunk, x, x.stride(0), self.a, *step, INPUTS=spec.inputs, **sizes
        )
        lora_kernels.expand[blocks, spec.slots, cdiv(spec.outputs, _TILE["COLUMNS"])](
            out, out.stride(0), shrunk, self.b, self.scales, *step, OUTPUTS=spec.outputs, **sizes
        )
