"""Decides how many drafts are worth making and verifying in a step.

Time has a price: the tokens that it yields at the present speed. A draft is verified if its chance
of being kept is above the price of one more token in the step. Another is made if the chance is
likely to pay for making it too.
"""

from collections.abc import Iterator

import numpy as np

from atom_plugin.speculation.acceptance import Acceptance
from atom_plugin.speculation.costs import StepCost
from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Drafter

_MARGIN = 1.1  # for what the costs leave out: sampling, and attention over a longer context
_PAYBACK_STEPS = 32  # Catching up is paid once, and serves about this many.
_SPEED_MEMORY = 0.9


class AdaptivePolicy:
    def __init__(self, verifying: StepCost, guessing: StepCost, requests: int) -> None:
        self.acceptance = Acceptance(requests)
        self._verifying, self._guessing = verifying, guessing
        self._tokens = self._time = 1.0  # of recent steps, as multiples of a step without drafts

    def draft(self, drafter: Drafter, chains: Chains, room: np.ndarray) -> list[list[int]]:
        """`room` is the most drafts that each row may get."""
        requests, rows = chains.requests.numpy(), len(room)
        plain_step = float(self._verifying(rows))
        price = _MARGIN * max(self._tokens / self._time, 1) * rows / plain_step
        self.acceptance.fade(requests)
        guessed: list[list[tuple[int, float]]] = [[] for _ in range(rows)]
        chances = np.empty((rows, 0))  # that each draft is kept, and so all before it
        guesses: Iterator | None = None
        spent = 0.0
        for depth in range(room.max()):
            so_far = (chances[:, -1] if depth else 1.0) * (depth < room)
            hoped = np.column_stack([chances, so_far * self.acceptance.rate(requests)])
            gain = self._best(hoped, price)[0] - self._best(chances, price)[0]
            cost = float(self._guessing(rows))
            if gain <= price * cost and not drafter.is_free:
                break
            if guesses is None:
                backlog = float(self._guessing(rows + drafter.backlog(chains))) - cost
                if backlog and gain <= price * (cost + backlog / _PAYBACK_STEPS):
                    break
                guesses = drafter.guesses(chains)
            tokens, confidence = next(guesses)
            spent += cost
            for row, guess in enumerate(zip(tokens.tolist(), confidence.tolist(), strict=True)):
                guessed[row].append(guess)
            chance = self.acceptance.chance(requests, confidence.numpy())
            chances = np.column_stack([chances, so_far * chance])
            if not chances[:, -1].any():
                break

        _, counts = self._best(chances, price)
        expected = sum(row[:count].sum() for row, count in zip(chances, counts, strict=True))
        spent += float(self._verifying(rows + counts.sum()))
        self._tokens += (1 - _SPEED_MEMORY) * (1 + expected / rows - self._tokens)
        self._time += (1 - _SPEED_MEMORY) * (spent / plain_step - self._time)
        for request, own in zip(requests.tolist(), guessed, strict=True):
            self.acceptance.expect(request, own)
        return [
            [token for token, _ in own[:count] if token != NO_DRAFT]
            for own, count in zip(guessed, counts, strict=True)
        ]

    def _best(self, chances: np.ndarray, price: float) -> tuple[float, np.ndarray]:
        """The profit of verifying the likeliest drafts, in tokens, and how many each row gets."""
        rows, depth = chances.shape
        order = np.argsort(-chances.ravel(), kind="stable")
        gains = np.concatenate([[0.0], chances.ravel()[order].cumsum()])
        seconds = self._verifying(rows + np.arange(len(gains)))
        profits = gains - price * (seconds - seconds[0])
        taken = int(profits.argmax())
        return float(profits[taken]), np.bincount(order[:taken] // max(depth, 1), minlength=rows)
