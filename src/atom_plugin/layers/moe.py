"""The mixture-of-experts block. Each rank holds a slice of every expert."""

from dataclasses import replace

import torch
from torch import Tensor

from atom_plugin.errors import ConfigError
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection, Routing
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.mlp import GatedMLP


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        router: Projection,
        routing: Routing,
        experts: ExpertWeights,
        shared: GatedMLP | None = None,  # one that cannot be among the experts
    ) -> None:
        count, hidden = router.weight.shape
        if why_invalid := routing.why_invalid(count):
            raise ConfigError(f"config.json: {why_invalid}")
        self._shared, self._add = shared, build.backend.add
        self.input_proj = shared.input_proj if shared else None
        self._shared_out = build.buffer("shared expert", hidden if shared else 0)
        self._route = build.backend.router(router, routing)
        self._experts = build.backend.experts(
            replace(experts, slots=routing.slots, max_tokens=build.limits.tokens)
        )
        self._choice = ExpertChoice(
            build.buffer("expert scores", count, torch.float32),
            build.buffer("expert ids", routing.slots, torch.int32),
            build.buffer("expert weights", routing.slots, torch.float32),
        )

    def __call__(self, out: Tensor, x: Tensor) -> None:
        choice = ExpertChoice(*(buffer[: len(x)] for buffer in self._choice))
        self._route(choice, x)
        self._experts(out, x, choice)
        if self._shared:
            self._shared(self._shared_out[: len(x)], x)
            self._add(out, self._shared_out[: len(x)])
