"""Drafts with a smaller model of the same vocabulary.

It runs only when drafts are wanted, and then first catches up. So it costs nothing under a load at
which drafts would not pay.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.layers.state import Provider, State
from atom_plugin.models.model import Model
from atom_plugin.speculation.drafter import Chains, Drafter, Guess, greedy
from atom_plugin.speculation.paging import BlockTables
from atom_plugin.speculation.slot_tags import SlotTags


class ModelDrafter(Drafter):
    def __init__(self, model: Model, target_ranks: TensorParallelGroup) -> None:
        self._model, self._limits = model, model.build.limits
        self._sampler, self._device = model.build.backend.sampler(), model.build.backend.device
        self._replicas = target_ranks if target_ranks.size > model.build.tp_group.size else None

    @property
    def state(self) -> State:
        return self._model.state

    def bind(self, provide: Provider) -> None:
        self._model.bind(provide)
        shapes = [each.binding[0].keys.shape for each in self.state.values()]
        blocks, block_size = (max(shape[axis] for shape in shapes) for axis in (0, 2))
        self._tags = SlotTags(blocks, block_size, self._limits.context)

    def backlog(self, chains: Chains) -> int:
        tables = BlockTables(self.state, chains).in_host_memory()
        return sum(len(positions) - 1 for positions in self._tags.missing(tables, chains.histories))

    def guesses(self, chains: Chains) -> Iterator[Guess]:
        tables, histories = BlockTables(self.state, chains), list(chains.histories)
        blocks, positions = tables.in_host_memory(), chains.lengths
        missing = self._tags.missing(blocks, histories)
        hidden = self._catch_up(tables, histories, missing)
        while True:
            for row, (history, written) in enumerate(zip(histories, missing, strict=True)):
                self._tags.write(blocks, row, history[: chains.context], written.start)
            guess = self._guess(hidden)
            yield guess
            tables.plan_decode(positions)
            hidden, positions = self._model.forward(guess.tokens), positions + 1
            missing = [range(len(history), len(history) + 1) for history in histories]
            histories = list(map(np.append, histories, guess.tokens.tolist()))

    def rehearse(self, token_ids: Tensor) -> None:
        self._guess(self._model.forward(token_ids))

    def _guess(self, hidden: Tensor) -> Guess:
        guess = greedy(self._sampler, self._model.logits(hidden))
        if self._replicas is None:
            return guess
        # A GPU's sums may differ from rank to rank, and the ranks must verify the same drafts.
        pairs = torch.stack([guess.tokens.float(), guess.confidence], dim=1)
        tokens, confidence = self._replicas.all_gather(pairs)[:, :2].unbind(dim=1)
        return Guess(tokens.long(), confidence)

    def _catch_up(
        self, tables: BlockTables, histories: list[np.ndarray], missing: list[range]
    ) -> Tensor:
        """Returns the hidden state of each row's last token."""
        last_states = []
        for runs in _in_steps(missing, self._limits.tokens):
            tables.plan_runs(runs)
            token_ids = np.concatenate([histories[row][run.start : run.stop] for row, run in runs])
            hidden = self._model.forward(torch.from_numpy(token_ids).to(self._device))
            ends = np.cumsum([len(run) for _, run in runs]) - 1
            is_last = [run.stop == missing[row].stop for row, run in runs]
            last_states.append(hidden[ends[is_last].tolist()])
        return torch.cat(last_states)


def _in_steps(missing: list[range], most_tokens: int) -> Iterator[list[tuple[int, range]]]:
    runs: list[tuple[int, range]] = []
    room = most_tokens
    for row, positions in enumerate(missing):
        while positions:
            run, positions = positions[:room], positions[room:]
            runs.append((row, run))
            room -= len(run)
            if not room:
                yield runs
                runs, room = [], most_tokens
    if runs:
        yield runs
