"""Drives one of our models with no host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import Batch, KVCache, Limits, Mesh, RecurrentCache, TensorParallelGroup
from atom_plugin.kernels.interface import Backend, Plan
from atom_plugin.kernels.verify import paged_cases
from atom_plugin.layers.state import PagedKV, RecurrentState
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source, load_model
from atom_plugin.models.model import WHOLE, Part

BLOCK = paged_cases.VLLM_PAGING.block_size
Tokens = list[int]


class Runner:
    def __init__(
        self,
        model: str | Path,
        backend: Backend,
        dtype: torch.dtype,
        context: int = 512,
        sequences: int = 4,
        ranks: TensorParallelGroup | None = None,
        fields: Mapping[str, Any] | None = None,  # in place of its config.json
        fp8_cache: bool = False,
        part: Part = WHOLE,
        mesh: Mesh | None = None,  # in place of `ranks`
        drafts: int = 0,
    ) -> None:
        source = Source.at(str(model), fields or read_fields(str(model)))
        limits = Limits(context * sequences, sequences, context, drafts)
        mesh = mesh or Mesh(ranks or TensorParallelGroup())
        self.model = load_model(source, dtype, backend, limits, mesh, fp8_cache, part)
        self.sampler, self._device = backend.sampler(), backend.device
        blocks = -(-context // BLOCK) * sequences
        self._table = torch.randperm(blocks, dtype=torch.int32).view(sequences, -1)
        self._lengths = [0] * sequences
        self._plan = next(iter(self.model.state.values())).kernel.new_plan(limits)

        def unwritten(_name: str, state: PagedKV) -> tuple[KVCache, Plan]:
            spec = state.spec
            shape = blocks, spec.kv_heads, BLOCK, spec.cached_dim
            nan = 255 if spec.fp8 else torch.nan
            memory = torch.full(shape, nan, dtype=spec.cache_dtype, device=self._device)
            return KVCache.within(memory, spec), self._plan

        def unwritten_slots(_name: str, state: RecurrentState) -> tuple[RecurrentCache, Plan]:
            memory = torch.full((1 + sequences, state.spec.slot_size), torch.nan)
            return RecurrentCache(memory.to(self._device)), self._recurrent_plan

        self._slots = 1 + torch.randperm(sequences)[:, None].to(self._device)
        self._recurrent_plan = next(iter(self.model.state.values())).kernel.new_plan(limits)
        self.model.bind(unwritten)
        self.model.bind_recurrent(unwritten_slots)

    def reject(self, counts: Sequence[int]) -> None:
        """Takes that many drafts back from each sequence."""
        for sequence, count in enumerate(counts):
            self._lengths[sequence] -= count

    def reset(self) -> None:
        self._lengths = [0] * len(self._lengths)

    def hidden(
        self,
        chunks: Sequence[Tokens],
        earlier: Mapping[str, Tensor] | None = None,
        replica_tokens: Sequence[int] = (),
    ) -> Sequence[Tensor]:
        """Appends chunks[i] to sequence i, and returns each chunk's hidden states.

        A later stage takes what the `earlier` one has handed on, in place of the tokens.
        """
        sizes = [len(chunk) for chunk in chunks]
        starts = self._lengths[: len(chunks)]
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        self._lengths[: len(chunks)] = ends
        positions = torch.cat([torch.arange(*span) for span in zip(starts, ends, strict=True)])
        owners = torch.arange(len(chunks)).repeat_interleave(torch.tensor(sizes))
        slots = self._table[owners, positions // BLOCK] * BLOCK + positions % BLOCK
        offsets = torch.tensor([0, *sizes]).cumsum(0)
        indices = offsets, torch.tensor(ends), positions, self._table[: len(chunks)], slots
        on_device = (each.to(self._device) for each in indices)
        self._plan.update(batch := Batch(*on_device, max(sizes), offsets, torch.tensor(ends)))
        if self.model.recurrent_state:
            self._recurrent_plan.update(replace(batch, block_table=self._slots[: len(chunks)]))
        tokens = torch.tensor([token for chunk in chunks for token in chunk], device=self._device)
        return self.model.forward(earlier or tokens, replica_tokens).split(sizes)

    def step(self, chunks: Sequence[Tokens]) -> list[Tensor]:
        """As `hidden`, but returns logits."""
        return [self.model.logits(states) for states in self.hidden(chunks)]

    def logits(self, tokens: Tokens, chunk: int | None = None) -> Tensor:
        """The logits after each of `tokens`, fed alone, `chunk` at a time."""
        self.reset()
        chunk = chunk or len(tokens)
        pieces = (tokens[start : start + chunk] for start in range(0, len(tokens), chunk))
        return torch.cat([self.step([piece])[0] for piece in pieces])

    def greedy(
        self, prompts: Sequence[Tokens], done: Callable[[Tokens], bool]
    ) -> list[tuple[Tokens, list[float]]]:
        """The tokens that follow each prompt, and their logprobs, decoded as one batch."""
        self.reset()
        outputs: list[tuple[Tokens, list[float]]] = [([], []) for _ in prompts]
        chunks = list(prompts)
        while running := [i for i, chunk in enumerate(chunks) if chunk]:
            states = self.hidden(chunks)
            logits = self.model.logits(torch.stack([states[i][-1] for i in running]))
            best = self.sampler.log_softmax(logits).amax(-1).tolist()
            for i, token, logprob in zip(running, logits.argmax(-1).tolist(), best, strict=True):
                outputs[i][0].append(token)
                outputs[i][1].append(logprob)
                chunks[i] = [] if done(outputs[i][0]) else [token]
        return outputs
