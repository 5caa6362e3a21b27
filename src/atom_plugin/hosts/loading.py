"""Loads our model for a host, and verifies that the host has built on it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from atom_plugin import machine
from atom_plugin.contract import Limits, Mesh
from atom_plugin.hosts import report
from atom_plugin.hosts.hand_over import is_ours
from atom_plugin.hosts.parallelism import Parallelism
from atom_plugin.hosts.seams import Host
from atom_plugin.hosts.tensor_parallel import advise_on_size
from atom_plugin.kernels import selection
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.layers.state import Provider, State
from atom_plugin.models.loading import Source, load_model
from atom_plugin.models.model import Model, Uses
from atom_plugin.speculation.config import Speculation
from atom_plugin.speculation.loading import draft_source, load_speculator, target_part
from atom_plugin.speculation.speculator import Speculator

FP8_CACHES = ("fp8", "fp8_e4m3")


class HostedModel(torch.nn.Module):
    """Each host's wrapper of our model is one of these."""

    decoder: Model
    speculator: Speculator | None = None

    def load(
        self,
        source: Source,
        dtype: torch.dtype,
        kv_dtype: str,
        limits: Limits,
        mesh: Mesh,
        layers: range,
        speculation: Speculation | None,
        cache_dir: str | None,
        uses: Uses,
    ) -> None:
        fp8_cache = kv_dtype in FP8_CACHES
        part = replace(target_part(speculation, source.fields), layers=layers, uses=uses)
        draft = draft_source(speculation, cache_dir)  # first, since it may be refused
        self.decoder = load_model(source, dtype, selection.backend(), limits, mesh, fp8_cache, part)
        if speculation:
            self.speculator = load_speculator(speculation, draft, self.decoder)

    @property
    def state(self) -> State:
        """The target's KV, and its drafter's."""
        return {**self.decoder.state, **(self.speculator.drafter.state if self.speculator else {})}

    def bind(self, provide: Provider) -> None:
        self.decoder.bind(provide)
        if self.speculator:
            self.speculator.drafter.bind(provide)


def set_torch_threads(model: torch.nn.Module) -> None:
    """On a CPU. Idle torch threads spin, on the cores that our own threads need."""
    all_native = isinstance(model, HostedModel) and selection.backend().name == "cpu"
    torch.set_num_threads(1 if all_native else machine.usable_cores())


def verify_and_announce(
    host: Host,
    model: Any,
    model_config: Any,
    parts: Mapping[str, tuple[type, type]],
    sizes: Parallelism,
    local_index: int,
) -> None:
    """The last step of start-up. `parts` gives the class in use and ours, for each role.

    The first process on each machine speaks for the rest.
    """
    for role, (in_use, ours) in parts.items():
        report.require_ours(role, in_use, ours)
    decoder = speculator = None
    if is_ours(model_config.hf_config):
        report.require_ours("model", type(model), HostedModel)
        decoder, speculator = model.decoder, model.speculator
    if local_index == 0:
        scheduler = parts["scheduler"][0].__name__
        speculation = speculator.method if speculator else "none"
        if decoder and isinstance(backend := selection.backend(), CpuBackend):
            advise_on_size(
                model_config.hf_text_config, sizes.tp_size, backend.library.threads, backend.nodes
            )
        report.announce_model(host, scheduler, decoder, model_config.dtype, sizes, speculation)
