"""Drives a gated delta net with random weights, for one sequence."""

import torch

from atom_plugin.contract import Batch, Limits, RecurrentCache
from atom_plugin.kernels.verify.measure import moved
from atom_plugin.kernels.verify.recurrent_cases import random_weights


class OneSequence:
    def __init__(self, backend, spec, block_size=2**30):
        self.spec, self.device = spec, backend.device
        self.op = backend.delta_net(spec, moved(random_weights(spec), self.device))
        self.plan = self.op.new_plan(Limits(512, 1, 8192))
        memory = torch.full((3, spec.slot_size), torch.nan, device=self.device)
        self.cache = RecurrentCache(memory, block_size)

    def prepared(self, x, cached, table=(1,)):
        """Plans the step, and gives what runs it."""
        ends, positions = torch.tensor([0, len(x)]), cached + torch.arange(len(x))
        indices = ends, ends[1:] + cached, positions, torch.tensor([table]), positions
        on_device = (each.to(self.device) for each in indices)
        self.plan.update(Batch(*on_device, len(x), ends, ends[1:] + cached))
        x = x.to(self.device, self.spec.dtype)
        out = x.new_zeros(len(x), self.spec.value_size)
        return lambda: self.op.run(out, x, self.cache, self.plan) or out

    def run(self, x, cached, table=(1,)):
        return self.prepared(x, cached, table)().cpu()
