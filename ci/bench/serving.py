"""Tokens a second over HTTP, for us and our peers in one run."""

import contextlib
import itertools
import statistics
import sys
from collections import defaultdict
from dataclasses import replace

from atom_plugin.models.config_file import read_fields
from ci.bench import limits
from ci.bench.workloads import ONE, TRIAL, WARM_UP

LIMIT, BEST_PEER = "the machine's limit", "best peer"
_HOPELESS = 0.4  # of its family's best in the trial: many prompt tokens would take it many minutes


def measure(candidates, model, workloads, rounds, with_limit=False):
    """Each one's scores. Memory would not hold every server, so only a family's best stay up."""
    scores, possible, running = defaultdict(list), defaultdict(list), {}

    def run(each, workload, seed):
        scores[each.name, workload].append(score := workload.run(each, model, seed))
        print(f"{workload.name}: {each.name} {score:.1f}", file=sys.stderr)

    def share_of_best(each, workload):
        kin = [other for other in candidates if _kind(other) == _kind(each)]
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
            replace(WARM_UP, clients=min(WARM_UP.clients, each.slots)).run(each, model, 0)
            if each.takes(TRIAL):
                run(each, TRIAL, 0)
            for workload in filter(each.takes, workloads):
                if workload is ONE or (share_of_best(each, TRIAL) or 1) > _HOPELESS:
                    run(each, workload, 0)
            for other in candidates:
                if other.name in running and not any(leads(other, w) for w in workloads):
                    running.pop(other.name).close()
        if with_limit:
            costs, meter = limits.Costs.of(read_fields(model)), everything.enter_context(
                limits.meter()
            )
        # Rounds are interleaved, so that the machine's moods fall on everyone alike.
        for workload, seed in itertools.product(workloads, range(1, rounds + 1)):
            for each in candidates:
                if leads(each, workload):
                    run(each, workload, seed)
            if with_limit:
                possible[LIMIT, workload].append(costs.best_score(meter(), workload))
    # The first round only chose the leaders.
    counted = {key: found[1:] or found for key, found in scores.items() if found} | possible
    return {key: statistics.median(found) for key, found in counted.items()}


def _kind(contender):
    return contender.races_with or contender.family


def _best_scores(candidates, workload, scores):
    """By family, and of all the peers, and the limit. What did not run has none."""
    best = {LIMIT: scores.get((LIMIT, workload), 0)}
    for each in candidates:
        for name in (each.family,) if each.is_ours else (each.family, BEST_PEER):
            best[name] = max(best.get(name, 0), scores.get((each.name, workload), 0))
    return {name: score for name, score in best.items() if score}


def against_best_peer(candidates, workloads, scores):
    """By workload, and then by family."""
    tables = {each.name: _best_scores(candidates, each, scores) for each in workloads}
    return {
        name: {family: score / best[BEST_PEER] for family, score in best.items()}
        for name, best in tables.items()
        if BEST_PEER in best
    }


def report(candidates, workloads, scores, baseline):
    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|")

    def speeds(name):
        found = (scores.get((name, workload)) for workload in workloads)
        return [f"{score:.1f}" if score else "" for score in found]

    names = [workload.name for workload in workloads]
    row("tokens/s", *names, "start-up, s", "idle memory, MiB")
    row(*["---"] * (len(names) + 3))
    for each in candidates:
        if any(speeds(each.name)):
            row(each.name, *speeds(each.name), f"{each.start_seconds:.0f}", each.idle_bytes >> 20)
    if any(speeds(LIMIT)):
        row(LIMIT, *speeds(LIMIT), "", "")
    print()
    row("ratio", *names)
    row(*["---"] * (len(names) + 1))
    tables = [_best_scores(candidates, workload, scores) for workload in workloads]
    ours = dict.fromkeys(each.family for each in candidates if each.is_ours)
    peers = dict.fromkeys(each.family for each in candidates if not each.is_ours)
    for top, bottom in itertools.product(ours, [*peers, BEST_PEER, LIMIT, baseline]):
        ratios = [f"{t[top] / t[bottom]:.2f}" if top in t and bottom in t else "" for t in tables]
        if top != bottom and any(ratios):
            row(f"{top} / {bottom}", *ratios)
