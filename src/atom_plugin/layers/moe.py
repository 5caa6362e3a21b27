"""The mixture-of-experts block. A rank holds a slice of each expert, or of those dealt to it."""

from dataclasses import replace

import torch
from torch import Tensor

from atom_plugin.errors import ConfigError
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Linear, Projection, Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.replicas import AcrossReplicas


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        router: Projection,
        routing: Routing,
        experts: ExpertWeights,
        shared: Layer | None = None,  # one that cannot be among the experts
    ) -> None:
        hidden = router.weight.shape[1]
        self._shared, self._add = shared, build.backend.add
        self.input_proj = shared.input_proj if shared else None
        self._shared_out = build.buffer("shared expert", hidden if shared else 0)
        self._routed: Linear = _RoutedExperts(build, router, routing, experts)
        if group := build.mesh.replicas_group:
            self._routed = AcrossReplicas(build, group, self._routed, hidden)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        self._routed(out, x)
        if self._shared:
            self._shared(self._shared_out[: len(x)], x)
            self._add(out, self._shared_out[: len(x)])


class _RoutedExperts:
    def __init__(
        self, build: Builder, router: Projection, routing: Routing, experts: ExpertWeights
    ) -> None:
        count = len(router.weight)
        if why_invalid := routing.why_invalid(count):
            raise ConfigError(f"config.json: {why_invalid}")
        self._route = build.backend.router(router, routing)
        own = build.own_experts(count)
        experts = replace(experts, first=own.start, elsewhere=count - len(own))
        self._experts = build.backend.experts(
            replace(experts, slots=routing.slots, max_tokens=build.most_expert_tokens)
        )
        self._choice = ExpertChoice(
            build.expert_buffer("expert scores", count, torch.float32),
            build.expert_buffer("expert ids", routing.slots, torch.int32),
            build.expert_buffer("expert weights", routing.slots, torch.float32),
        )

    def __call__(self, out: Tensor, x: Tensor) -> None:
        choice = ExpertChoice(*(buffer[: len(x)] for buffer in self._choice))
        self._route(choice, x)
        self._experts(out, x, choice)
