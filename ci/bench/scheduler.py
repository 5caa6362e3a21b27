"""What our scheduler costs against the installed host's own.

Run it from the repository's root, in a host's environment: python -m ci.bench.scheduler
"""

import argparse
import functools
import gc
import importlib
import random
import statistics
import time
from collections import Counter

from tests.conftest import HOST
from tests.e2e.server import Server
from tests.simulation.core import VOCAB, Clients, Job, Scenario

ROUND = 16  # steps, in which each request fills one block
LIMIT = 1.15


class Stopwatch:
    """Adds up the CPU time of chosen calls."""

    seconds = 0.0

    def count(self, owner, name, sign=1):
        """A `sign` of -1 takes out a call that is made inside a counted one."""
        method = getattr(owner, name)

        def timed(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            self.seconds += sign * (time.thread_time() - start)
            return result

        setattr(owner, name, timed)

    def lap(self):
        seconds, self.seconds = self.seconds, 0.0
        return seconds


def time_vllm(engine, stopwatch):
    stopwatch.count(engine.scheduler, "schedule")
    stopwatch.count(engine.scheduler, "update_from_output")


def time_sglang(engine, stopwatch):
    stopwatch.count(engine.scheduler, "turn")
    stopwatch.count(engine.scheduler.tp_worker, "forward_batch_generation", sign=-1)


# For each host: which calls on its simulated engine are the scheduler's share of a step.
TIMERS = {"vllm": time_vllm, "sglang": time_sglang}


def jobs(count, max_tokens):
    rng = random.Random(0)
    return [
        Job(f"job-{n}", rng.choices(range(VOCAB), k=32 + n % ROUND), max_tokens)
        for n in range(count)
    ]


def step_costs(driver, running, rounds):
    """Seconds for a decode step, stock and ours. They take turns, so that noise hits both."""
    length = 64 + (rounds + 2) * ROUND
    scenario = Scenario(
        seed=2,
        kv_tokens=running * (length + ROUND),
        max_length=length + ROUND,
        max_running=running,
        step_tokens=running * 64,
    )
    runs = [(driver.start(scenario, stock), Stopwatch(), []) for stock in (True, False)]
    for engine, stopwatch, _ in runs:
        TIMERS[HOST](engine, stopwatch)
        for job in jobs(running, length - 48):
            engine.add(job)
    gc.freeze()  # as both hosts do once they have started
    for _ in range(1 + rounds):
        for engine, stopwatch, laps in runs:
            outputs = [engine.step() for _ in range(ROUND)]
            if len(outputs[-1]) != running:
                raise RuntimeError(f"{len(outputs[-1])} requests are running, not {running}")
            laps.append(stopwatch.lap() / ROUND)
    return [statistics.median(laps[1:]) for _, _, laps in runs]


def work_under_pressure(driver, stock):
    totals = Counter()
    for seed in range(4):  # A driver derives some of its settings from the seed.
        clients = Clients(driver.start(Scenario(seed=seed, kv_tokens=1024), stock))
        for job in jobs(64, 96):
            clients.add(job)
        clients.drain()
        totals.update(clients.engine.counts())
    return totals


def against_stock(sizes, rounds):
    driver = importlib.import_module(f"tests.simulation.{HOST}_driver")
    rows = {}
    for running in sizes:
        costs = step_costs(driver, running, rounds)
        rows[f"ms a step, {running} running"] = [1000 * cost for cost in costs], LIMIT
    work = [work_under_pressure(driver, stock) for stock in (True, False)]
    for name in ("steps", "preemptions"):
        rows[f"{name} under KV pressure"] = [counts[name] for counts in work], 1

    print(f"| {HOST} | stock | ours | ratio |\n|---|---|---|---|")
    for name, ((stock, ours), _) in rows.items():
        print(f"| {name} | {stock:.4g} | {ours:.4g} | {ours / stock:.2f} |")
    if missed := [name for name, ((stock, ours), limit) in rows.items() if ours > limit * stock]:
        raise SystemExit(f"worse than stock: {', '.join(missed)}")


def async_on_and_off(rounds):
    rng = random.Random(0)

    def prompt():
        return rng.choices(range(1000, 20_000), k=64)

    def first_token_ms(server):
        start = time.perf_counter()
        stream = server.client.completions.create(
            model=server.options.model, prompt=prompt(), max_tokens=4, stream=True
        )
        next(stream)
        elapsed = time.perf_counter() - start
        list(stream)
        return 1000 * elapsed

    def tokens_a_second(server, clients):
        start = time.perf_counter()
        server.generate_together([{"prompt": prompt(), "max_tokens": 64} for _ in range(clients)])
        return 64 * clients / (time.perf_counter() - start)

    measures = {
        "first token, ms": first_token_ms,
        "tokens/s, 1 client": functools.partial(tokens_a_second, clients=1),
        "tokens/s, 16 clients": functools.partial(tokens_a_second, clients=16),
    }
    print(f"| {HOST} | async on | off | median ratio | quartiles |\n|---|---|---|---|---|")
    pair = Server(async_scheduling=True), Server(async_scheduling=False)
    with pair[0], pair[1]:
        for name, measure in measures.items():
            laps = [[measure(server) for server in pair] for _ in range(1 + rounds)][1:]
            on, off = map(statistics.median, zip(*laps, strict=True))
            low, ratio, high = statistics.quantiles([on / off for on, off in laps])
            print(f"| {name} | {on:.1f} | {off:.1f} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--rounds", type=int, default=7, help="the median of these is reported")
    parser.add_argument(
        "--end-to-end",
        action="store_true",
        help="compare async scheduling on and off on a real server instead",
    )
    args = parser.parse_args()
    if args.end_to_end:
        async_on_and_off(args.rounds)
    else:
        against_stock(args.running, args.rounds)


if __name__ == "__main__":
    main()
