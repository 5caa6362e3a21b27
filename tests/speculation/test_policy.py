"""The policy against made-up machines and drafters, on a simulated clock."""

import itertools
import random

import numpy as np
import pytest
import torch

from atom_plugin.speculation import costs
from atom_plugin.speculation.config import Method
from atom_plugin.speculation.costs import StepCost
from atom_plugin.speculation.drafter import Chains, Drafter, Guess
from atom_plugin.speculation.policy import AdaptivePolicy
from tests.models.families import save
from tests.speculation.engine import Engine

SIZES = (1, 2, 4, 8, 16, 32, 64)
# Memory bounds a step up to 8 tokens, and the multipliers after that.
TARGET = StepCost(SIZES, (60, 60, 62, 66, 120, 240, 480))
SMALL_MODEL = StepCost(SIZES, tuple(each / 12 for each in TARGET.seconds))
LOOKUP = StepCost(SIZES, (0,) * len(SIZES))
RIGHT, WRONG = 1, 0


class Gambler(Drafter):
    """Each row's guess is right with its own chance, and it always claims the same."""

    def __init__(self, chances, is_free=False, claim=0.7):
        self.chances, self.is_free, self._claim = chances, is_free, claim
        self.passes, self.waiting, self._rng = 0, 0, random.Random(0)

    def backlog(self, chains):
        return self.waiting

    def guesses(self, chains):
        while True:
            self.passes += 1
            tokens = [int(self._rng.random() < chance) for chance in self.chances]
            yield Guess(torch.tensor(tokens), torch.full((len(tokens),), self._claim))


def simulate(policy, drafter, guessing, steps=400):
    """The speed as a multiple of that without drafts, and each row's mean number of drafts."""
    rows, tokens, clock, drafted = len(drafter.chances), 0, 0.0, 0
    for _ in range(steps):
        before = drafter.passes
        drafts = policy.draft(drafter, Chains(torch.arange(rows), None, None, 0), np.full(rows, 6))
        counts = np.array(list(map(len, drafts)))
        clock += TARGET(rows + counts.sum()) + (drafter.passes - before) * guessing(rows)
        drafted += counts
        for row, own in enumerate(drafts):
            sampled = [RIGHT] * (1 + len(list(itertools.takewhile(bool, own))))
            policy.acceptance.learn(row, sampled)
            tokens += len(sampled)
    return tokens / clock / (rows / TARGET(rows)), drafted / steps


def speed_up(chances, guessing):
    policy = AdaptivePolicy(TARGET, guessing, len(chances))
    return simulate(policy, Gambler(chances, is_free=guessing is LOOKUP), guessing)


@pytest.mark.parametrize("guessing", [SMALL_MODEL, LOOKUP])
@pytest.mark.parametrize("rows", [1, 4, 16, 100])
@pytest.mark.parametrize("chance", [0.0, 0.1, 0.4, 0.7, 0.95])
def test_it_comes_near_the_best_fixed_length_and_never_loses(guessing, rows, chance):
    best = max(
        sum(chance**kept for kept in range(drafts + 1))
        / (TARGET(rows * (drafts + 1)) + drafts * guessing(rows))
        for drafts in range(7)
    ) * TARGET(rows)
    assert speed_up([chance] * rows, guessing)[0] > max(0.97, 0.9 * best)


def test_the_room_in_a_step_goes_to_the_request_whose_drafts_are_right():
    _, (good, bad) = speed_up([0.95, 0.1], LOOKUP)
    assert good > 5 and bad < 1


def test_drafts_resume_once_they_are_right_again():
    policy, drafter = AdaptivePolicy(TARGET, SMALL_MODEL, 1), Gambler([0.0])
    assert simulate(policy, drafter, SMALL_MODEL)[1][0] < 0.3
    drafter.chances = [0.9]
    assert simulate(policy, drafter, SMALL_MODEL)[0] > 2


def test_a_long_catch_up_is_not_made_for_a_small_gain():
    policy, drafter = AdaptivePolicy(TARGET, SMALL_MODEL, 4), Gambler([0.7] * 4)
    drafter.waiting = 100_000
    simulate(policy, drafter, SMALL_MODEL, steps=20)
    assert drafter.passes == 0


def test_no_row_gets_more_than_its_room():
    policy, chains = AdaptivePolicy(TARGET, LOOKUP, 3), Chains(torch.arange(3), None, None, 0)
    drafts = policy.draft(Gambler([1.0] * 3, True, 0.99), chains, np.array([0, 1, 3]))
    assert list(map(len, drafts)) == [0, 1, 3]


def test_costs_are_measured_for_both_models(tmp_path, cpu):
    engine = Engine(save(tmp_path, "mixtral"), cpu, Method.DRAFT_MODEL, tmp_path, tokens=20)
    for cost in costs.measure(engine.model, engine.drafter):
        assert cost.tokens == (1, 2, 4, 8, 16)
        assert 0 < cost(1) <= cost(3) <= cost(16) == pytest.approx(cost(32) / 2)
