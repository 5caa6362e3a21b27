"""Drafts with a smaller model of the same vocabulary.

It runs only when drafts are wanted, and then first catches up. So it costs nothing under a load at
which drafts would not pay. Each KV slot is tagged with the prefix that it was computed for, which
tells what is missing after a rejection, a pause, a preemption or a hit in the prefix cache.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.layers.state import Provider, State
from atom_plugin.models.model import Model
from atom_plugin.speculation.drafter import Chains, Drafter, Guess, greedy
from atom_plugin.speculation.paging import NULL_BLOCK, BlockTables


class ModelDrafter(Drafter):
    def __init__(self, model: Model, target_ranks: TensorParallelGroup) -> None:
        self._model, self._limits = model, model.build.limits
        self._sampler, self._device = model.build.backend.sampler(), model.build.backend.device
        self._replicas = target_ranks if target_ranks.size > model.build.tp_group.size else None
        self._hash_factors = np.random.default_rng(0).integers(2**63, size=self._limits.context)

    @property
    def state(self) -> State:
        return self._model.state

    def bind(self, provide: Provider) -> None:
        self._model.bind(provide)
        blocks, _, block_size, _ = next(iter(self.state.values())).binding[0].keys.shape
        self._tags = np.zeros((blocks, block_size), dtype=np.int64)

    def backlog(self, chains: Chains) -> int:
        missing = self._missing(chains, BlockTables(self.state, chains))
        return sum(len(positions) - 1 for positions in missing)

    def guesses(self, chains: Chains) -> Iterator[Guess]:
        tables, histories = BlockTables(self.state, chains), list(chains.histories)
        blocks = tables.first_group()[0].cpu().numpy()
        missing = self._missing(chains, tables)
        hidden = self._catch_up(tables, histories, missing)
        positions = chains.lengths
        while True:
            for row, history in enumerate(histories):
                self._tag(blocks[row], history[: chains.context], missing[row].start)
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

    def _missing(self, chains: Chains, tables: BlockTables) -> list[range]:
        """For each row, from its first position without the right KV. The last is always run."""
        table, block_size = tables.first_group()
        missing = []
        for blocks, history in zip(table.cpu().numpy(), chains.histories, strict=True):
            length, blocks = len(history), blocks[: -(-len(history) // block_size)]
            is_wrong = self._tags[blocks].ravel()[:length] != self._prefix_hashes(history)
            is_wrong &= (blocks != NULL_BLOCK).repeat(block_size)[:length]
            is_wrong[-1] = True
            missing.append(range(int(is_wrong.argmax()), length))
        return missing

    def _tag(self, blocks: np.ndarray, history: np.ndarray, first: int) -> None:
        block_size = self._tags.shape[1]
        stop = min(len(history), len(blocks) * block_size)
        nth_block, offsets = np.divmod(np.arange(first, stop), block_size)
        self._tags[blocks[nth_block], offsets] = self._prefix_hashes(history[:stop])[first:]

    def _prefix_hashes(self, history: np.ndarray) -> np.ndarray:
        """A collision would only cost some drafts."""
        return np.cumsum((history + 1) * self._hash_factors[: len(history)])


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
