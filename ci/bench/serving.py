"""Tokens a second over HTTP, for us and our peers in one run."""

import contextlib
import itertools
import statistics
import sys
from collections import defaultdict

from ci.bench.contenders import US, US_ON_SGLANG
from ci.bench.workloads import ONE, TRIAL, WARM_UP

_HOPELESS = 0.4  # of its family's best in the trial: many prompt tokens would take it many minutes


def measure(candidates, model, workloads, rounds):
    """Each one's scores. Memory would not hold every server, so only a family's best stay up."""
    scores, running = defaultdict(list), {}

    def run(each, workload, seed):
        scores[each.name, workload].append(score := workload.run(each, model, seed))
        print(f"{workload.name}: {each.name} {score:.1f}", file=sys.stderr)

    def share_of_best(each, workload):
        kin = [other for other in candidates if other.family == each.family]
        best = max(scores[other.name, workload][:1] for other in kin)
        return scores[each.name, workload][0] / best[0] if scores[each.name, workload] else None

    def leads(each, workload):
        return share_of_best(each, workload) == 1

    with contextlib.ExitStack() as everything:
        for each in candidates:
            if each.worth_it_if and each.worth_it_if.name not in running:
                continue
            print(f"starting {each.name}", file=sys.stderr)
            running[each.name] = everything.enter_context(contextlib.ExitStack())
            running[each.name].enter_context(each.serving())
            WARM_UP.run(each, model, 0)
            if each.takes(TRIAL):
                run(each, TRIAL, 0)
            for workload in filter(each.takes, workloads):
                if workload is ONE or (share_of_best(each, TRIAL) or 1) > _HOPELESS:
                    run(each, workload, 0)
            for other in candidates:
                if other.name in running and not any(leads(other, w) for w in workloads):
                    running.pop(other.name).close()
        # Rounds are interleaved, so that the machine's moods fall on everyone alike.
        for workload, seed, each in itertools.product(workloads, range(1, rounds + 1), candidates):
            if leads(each, workload):
                run(each, workload, seed)
    # The first round only chose the leaders.
    return {key: statistics.median(found[1:] or found) for key, found in scores.items() if found}


def best_of_each_family(candidates, workloads, scores):
    """By family, and then by workload."""
    table = defaultdict(dict)
    for each, workload in itertools.product(candidates, workloads):
        found = scores.get((each.name, workload), 0)
        table[each.family][workload.name] = max(table[each.family].get(workload.name, 0), found)
    return dict(table)


def report(candidates, workloads, scores):
    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|")

    names = [workload.name for workload in workloads]
    row("tokens/s", *names, "start-up, s", "idle memory, MiB")
    row(*["---"] * (len(names) + 3))
    for each in candidates:
        if not any(found := [scores.get((each.name, workload)) for workload in workloads]):
            continue
        cells = (f"{score:.1f}" if score else "" for score in found)
        row(each.name, *cells, f"{each.start_seconds:.0f}", each.idle_bytes >> 20)
    best = best_of_each_family(candidates, workloads, scores)
    print()
    row("ratio", *names)
    row(*["---"] * (len(names) + 1))
    for family in (each for each in best if each != US and US in best):
        top, bottom = (family, US) if family == US_ON_SGLANG else (US, family)
        pairs = ((best[top][name], best[bottom][name]) for name in names)
        row(f"{top} / {bottom}", *(f"{a / b:.2f}" if b else "" for a, b in pairs))
    return best
