"""Low-rank updates in plain torch. Nothing is read back, so a GPU's graph can hold them."""

import torch
from torch import Tensor

from atom_plugin.contract import LowRank
from atom_plugin.kernels.interface import LoraSpec


class Lora:
    def __init__(self, spec: LoraSpec, device: torch.device) -> None:
        self.spec, rank = spec, spec.rank
        self.a = torch.zeros(spec.slots, rank, spec.inputs, dtype=spec.dtype, device=device)
        self.b = torch.zeros(spec.slots, rank, spec.outputs, dtype=spec.dtype, device=device)
        self.ranks = torch.zeros(spec.slots, dtype=torch.int32, device=device)
        self.scales = torch.zeros(spec.slots, dtype=torch.float32, device=device)

    def load(self, slot: int, update: LowRank | None) -> None:
        self.a[slot], self.b[slot], self.ranks[slot] = 0, 0, 0
        if update:
            self.spec.check(update)
            rank = len(update.a)
            self.a[slot, :rank], self.b[slot, :rank] = update.a, update.b.T
            self.ranks[slot], self.scales[slot] = rank, update.scale

    def __call__(self, out: Tensor, x: Tensor, token_slots: Tensor) -> None:
        for slot, (a, b, scale) in enumerate(zip(self.a, self.b, self.scales, strict=True)):
            updated = out.float() + scale * (x.float() @ a.float().T @ b.float())
            out.copy_(torch.where(token_slots[:, None] == slot, updated, out))
