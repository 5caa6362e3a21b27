"""A seeded simulator for a host's real scheduler, with a fake model in place of the worker.

A host's driver is the module `tests.simulation.<host>_driver`. Its `start(scenario, stock)` returns
an `Engine`: our scheduler, or with `stock` the host's own. `simulate` plays a scenario on it.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

VOCAB = 997
MAX_LENGTH = 256
STEP_LIMIT = 20_000
RECURRENT = "recurrent"  # among `windows`: a group that keeps one state for each request


class FakeModel:
    """Its next token is a hash of the KV that it reads, so wrong or unwritten KV changes it.

    It has one KV group for each of `windows`: a sliding window's length, None for all tokens, or
    RECURRENT.
    """

    def __init__(self, windows: Sequence[int | str | None] = (None,), drafts: int = 0):
        self.groups, self.drafts = [(window, {}) for window in windows], drafts

    def forward(self, slots: Sequence[Sequence[int]], start: int, tokens: Sequence[int]):
        """Run `tokens` from position `start`; return the token sampled after each of them.

        `slots[group][position]` is where the host keeps that position's KV. In a recurrent group it
        is the slot of the state that ends there.
        """
        if min(tokens) < 0:
            raise Violation(f"a placeholder reached the model: {list(tokens)}")
        states = [0] * len(tokens)
        for (window, kv), where in zip(self.groups, slots, strict=True):
            if window == RECURRENT:
                hashes = self.recur(kv, where[start + len(tokens) - 1], start, tokens)
                states = [state + each for state, each in zip(states, hashes, strict=True)]
                continue
            first = max(0, start - window + 1) if window else 0
            total = sum(kv.get(slot, -1) for slot in where[first:start])
            for position, token in enumerate(tokens, start):
                kv[where[position]] = hash((token, position, 0 if window else total)) >> 16
                total += kv[where[position]]
                states[position - start] += total
                if window and position >= window - 1:
                    total -= kv.get(where[position - window + 1], -1)
        return [hash((state,)) % VOCAB for state in states]

    def recur(self, slots, slot, start, tokens):
        """A slot has the state at each length from which our kernels could go on."""
        hashes = [slots.get(slot, {}).get(start, -1) if start else 0]
        for token in tokens:
            hashes.append(hash((hashes[-1], token)) >> 16)
        certain = 1 if len(tokens) <= 1 + self.drafts else len(tokens)
        slots[slot] = dict(enumerate(hashes[certain:], start + certain))
        return hashes[1:]


def in_order(length: int, windows) -> list[Sequence[int]]:
    """The slots of a run that has the memory to itself."""
    return [[0] * length if window == RECURRENT else range(length) for window in windows]


def continuation(tokens: Sequence[int], count: int, windows=(None,)) -> list[int]:
    """The next `count` tokens in a plain sequential run."""
    model, slots = FakeModel(windows), in_order(len(tokens) + count, windows)
    output = model.forward(slots, 0, tokens)[-1:]
    while len(output) < count:
        output += model.forward(slots, len(tokens) + len(output) - 1, output[-1:])
    return output


@dataclass(frozen=True, eq=False)
class Job:
    """One request. A lower `priority` goes first."""

    id: str
    prompt: Sequence[int]
    max_tokens: int
    priority: int = 0
    stop_token: int | None = None

    def expected(self, windows=(None,)) -> list[int]:
        tokens = continuation(self.prompt, self.max_tokens, windows)
        return tokens[: tokens.index(self.stop_token) + 1] if self.stop_token in tokens else tokens


@dataclass(frozen=True)
class Scenario:
    """How the engine is set up. A driver ignores what its host has no setting for."""

    seed: int = 0
    block_size: int = 16
    kv_tokens: int = 4096  # usable by each KV group
    max_length: int = MAX_LENGTH
    max_running: int = 16
    step_tokens: int = 256
    chunk_tokens: int = 0  # the most that one prompt may take of a step; 0 for no limit
    steps_in_flight: int = 2  # 1 is synchronous scheduling
    drafts: int = 0
    priorities: bool = False
    prefix_caching: bool = True
    windows: tuple[int | str | None, ...] = (None,)
    stages: int = 1  # of a pipeline. With as many steps in flight, scheduling is synchronous.

    @classmethod
    def from_seed(cls, seed: int) -> "Scenario":
        pick = random.Random(f"scenario {seed}").choice
        scenario = cls(
            seed=seed,
            block_size=pick([4, 16, 16]),
            kv_tokens=MAX_LENGTH + pick([16, 16, 16, 48, 112, 2048]),
            max_running=pick([2, 4, 16, 16]),
            step_tokens=pick([24, 64, 100, 256]),
            chunk_tokens=pick([0, 7, 16, 20, 32]),
            steps_in_flight=pick([1, 2, 2, 3, 4]),
            drafts=pick([0, 0, 1, 3]),
            priorities=pick([False, True]),
            prefix_caching=pick([True, True, True, False]),
            windows=pick([(None,), (None,), (None,), (None, 32)]),
        )
        stages = 1 if scenario.drafts else min(pick([1, 1, 2, 3]), scenario.steps_in_flight)
        if seed % 7 == 6:
            scenario = replace(scenario, windows=(None, RECURRENT))
        return replace(scenario, stages=stages)


@dataclass(frozen=True)
class Output:
    """What a client receives for one request from one step."""

    id: str
    tokens: Sequence[int]
    finished: bool = False
    error: str | None = None


class Engine(Protocol):
    def add(self, job: Job) -> None: ...

    def abort(self, job: Job) -> None:
        """No token may follow. The simulator reuses the id at once, unless `id_is_free` says no."""

    def id_is_free(self, job_id: str) -> bool:
        """Whether the host would accept a new request with this id."""

    def reset_cache(self) -> None:
        """Empty the prefix cache, preempting whatever runs."""

    def step(self) -> list[Output]:
        """One turn of the host's loop: plan a step, and land the oldest if enough are in flight."""

    def busy(self) -> bool: ...

    def leaks(self) -> list[str]:
        """Once idle: a description of any KV or bookkeeping that is still held."""

    def counts(self) -> dict[str, int]:
        """`steps` and `preemptions`, and the ledger's counters if there is a ledger."""


class Violation(Exception):
    """The engine broke a promise. Raised, not asserted, so that `python -O` keeps the check."""


@dataclass
class Clients:
    """Sends jobs to an engine, and checks each token as it arrives."""

    engine: Engine
    windows: tuple[int | str | None, ...] = (None,)
    waiting: dict[str, Job] = field(default_factory=dict)
    expected: dict[Job, list[int]] = field(default_factory=dict)
    received: dict[Job, list[int]] = field(default_factory=dict)
    errors: dict[Job, str] = field(default_factory=dict)

    def add(self, job: Job) -> Job:
        self.waiting[job.id] = job
        self.expected[job], self.received[job] = job.expected(self.windows), []
        self.engine.add(job)
        return job

    def abort(self, job: Job) -> None:
        del self.waiting[job.id]
        self.engine.abort(job)

    def step(self) -> None:
        for output in self.engine.step():
            job = self.waiting.get(output.id)
            if job is None:
                if output.tokens:
                    raise Violation(f"{output} arrived after its request had ended")
                continue
            received, expected = self.received[job], self.expected[job]
            received += output.tokens
            if output.error:
                self.errors[job] = output.error
            complete = output.finished and not output.error
            if received != (expected if complete else expected[: len(received)]):
                raise Violation(f"wrong tokens for {job.id}: {received}, not {expected}")
            if output.finished:
                del self.waiting[job.id]

    def drain(self) -> None:
        """Run until idle. Every request must have ended, and all KV must be free."""
        for _ in range(STEP_LIMIT):
            if not self.engine.busy():
                break
            self.step()
        if self.waiting or self.engine.busy():
            raise Violation(f"requests never ended: {list(self.waiting)}")
        if leaks := self.engine.leaks():
            raise Violation(f"leaked: {leaks}")


def simulate(engine: Engine, scenario: Scenario, aborts: bool = True) -> Counter:
    """Play the traffic of `scenario.seed`, and return counts of what happened.

    With `aborts` there are also reused ids and cache resets.
    """
    rng = random.Random(f"traffic {scenario.seed}")
    clients, counts = Clients(engine, scenario.windows), Counter()
    prefixes = [rng.choices(range(VOCAB), k=200) for _ in range(2)]
    abort_rate, reset_rate = rng.choice([(0, 0), (0.05, 0), (0, 0.03), (0.1, 0.02)])
    arrival_rate = rng.choice([0.1, 0.4, 1])

    def new_job(job_id: str) -> Job:
        if clients.expected and rng.random() < 0.25:
            # A conversation goes on, or a prompt is sent again: both hit the prefix cache.
            earlier, answer = rng.choice(list(clients.expected.items()))
            prompt = [*earlier.prompt, *answer[: rng.choice([0, len(answer)])]][:200]
        else:
            shared = rng.choice(prefixes)[: rng.choice([0, 0, rng.randrange(100)])]
            own = rng.choice([1, rng.randint(1, 60), rng.randint(60, 200)])
            prompt = (shared + rng.choices(range(VOCAB), k=own))[:200]
        length = rng.choice([1, 2, rng.randint(3, 48), rng.randint(24, 48)])
        stop = rng.choice(continuation(prompt, length, scenario.windows))
        priority = rng.randrange(4) if scenario.priorities else 0
        return Job(job_id, prompt, length, priority, stop if rng.random() < 0.3 else None)

    arrivals = rng.randint(4, 24)
    for _ in range(STEP_LIMIT):
        if not arrivals and not clients.waiting:
            break
        if arrivals and rng.random() < arrival_rate:
            arrivals -= 1
            clients.add(new_job(f"job-{arrivals}"))
        if aborts and clients.waiting and rng.random() < abort_rate:
            victim = rng.choice(list(clients.waiting.values()))
            clients.abort(victim)
            counts["aborts"] += 1
            if rng.random() < 0.5 and engine.id_is_free(victim.id):
                clients.add(new_job(victim.id))
                counts["reused_ids"] += 1
        if aborts and counts["cache_resets"] < 5 and rng.random() < reset_rate:
            engine.reset_cache()
            counts["cache_resets"] += 1
        clients.step()
    clients.drain()

    counts.update(engine.counts())
    if clients.errors or counts["placeholders_backfilled"]:
        raise Violation(f"a healthy run needed repairs: {counts} {list(clients.errors.values())}")
    counts.update(requests=len(clients.received), tokens=sum(map(len, clients.received.values())))
    return counts


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(VOCAB), k=length)


def step_until(clients: Clients, condition: Callable[[], object]) -> None:
    for _ in range(1000):
        if condition():
            return
        clients.step()
    raise Violation("the scenario never reached the state that it is about")
