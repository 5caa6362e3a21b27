"""Drafts with a head: MTP, EAGLE or EAGLE-3. It never waits for the device."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from atom_plugin.layers.state import Provider, State, bind
from atom_plugin.models.heads.head import Head, HeadOutput
from atom_plugin.speculation.drafter import PREFIX, Chains, Drafter, Guess, Step, greedy
from atom_plugin.speculation.paging import BlockTables


class HeadDrafter(Drafter):
    reads_histories = False

    def __init__(self, head: Head, requests: int) -> None:
        self._head, build = head, head.build
        self._sampler = build.backend.sampler()
        # The head's output at each request's last token, from which its next chain starts.
        shape, device = (2, requests, head.family.hidden_size), build.backend.device
        self._latest = HeadOutput(*torch.zeros(shape, dtype=build.dtype, device=device))

    @property
    def state(self) -> State:
        return {PREFIX + name: state for name, state in self._head.state.items()}

    def bind(self, provide: Provider) -> None:
        bind(self.state, provide)

    def follow(self, step: Step) -> None:
        """The target's states last only until its next step, so the head cannot catch up later."""
        following = step.token_ids.clamp(min=0).roll(-1)
        following[step.last_kept] = step.next_tokens.clamp(min=0).to(following.dtype)
        output = self._head.forward(following, self._head.target_states(len(following)))
        for kept, new in zip(self._latest, output, strict=True):
            kept[step.requests] = new[step.last_kept]

    def guesses(self, chains: Chains) -> Iterator[Guess]:
        tables = BlockTables(self.state, chains)
        output = HeadOutput(*(each[chains.requests] for each in self._latest))
        for depth in itertools.count():
            guess = self._guess(output)
            yield guess
            tables.plan_decode(chains.lengths - 1 + depth)
            output = self._head.forward(guess.tokens, output.fed_back)

    def rehearse(self, token_ids: Tensor) -> None:
        self._guess(self._head.forward(token_ids, self._head.target_states(len(token_ids))))

    def _guess(self, output: HeadOutput) -> Guess:
        own_ids, confidence = greedy(self._sampler, self._head.logits(output.for_logits))
        return Guess(self._head.target_ids(own_ids), confidence)
