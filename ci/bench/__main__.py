"""Measures the machine, us and our peers, prints the figures and draws the plot."""

import argparse
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from ci.bench import (
    adapters,
    embeddings,
    hybrid,
    memory,
    perplexity,
    roofline,
    scaling,
    serving,
    shares,
    sparse,
    speculation,
)
from ci.bench.comparisons import COMPARISONS, LARGE, MEDIUM
from ci.bench.contenders import CORES, CPU, SGLANG, VLLM, unwind_on_signals
from tests.e2e.server import SMOLLM

_PLOTTED = {"dense", "moe", "int8", "8bit", "4bit"}


def schedulers():
    for host in (VLLM, SGLANG):
        subprocess.run([host / "python", "-m", "ci.bench.scheduler", "--rounds", "5"], check=True)


# Each takes the command's arguments, and a function that says whether a name is wanted.
ALONE = {
    "roofline": lambda args, wanted: roofline.main(args.rounds or 5),
    "roofline-1.7b": lambda args, wanted: roofline.formats(LARGE, args.rounds or 3, wanted),
    "roofline-hybrid": lambda args, wanted: hybrid.main(args.rounds or 5),
    "lora": lambda args, wanted: adapters.main(args.rounds or 5),
    "embeddings": lambda args, wanted: embeddings.main(args.rounds or 3, args.lean),
    "perplexity": lambda args, wanted: perplexity.main([MEDIUM, LARGE], wanted),
    "formats": lambda args, wanted: perplexity.at_load(SMOLLM),
    "memory": lambda args, wanted: memory.main(),
    "shares": lambda args, wanted: shares.main(),
    "scaling": lambda args, wanted: scaling.main(),
    "sparse": lambda args, wanted: sparse.main(),
    "speculation": lambda args, wanted: speculation.main(),
    "scheduler": lambda args, wanted: schedulers(),
}


def arguments():
    parts = [*COMPARISONS, *ALONE]
    parser = argparse.ArgumentParser(
        prog="ci/benchmark", description=__doc__, epilog="For a GPU, see `ci/benchmark gpu --help`."
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default: {' '.join(parts)}")
    add("--rounds", type=int, help="of a race or a roofline: 5, or 3 for the larger models")
    add(
        "--skip",
        type=re.compile,
        metavar="REGEX",
        help="of 'PART server name', 'roofline-1.7b FORMAT' and 'perplexity MODEL FORMAT'",
    )
    add(
        "--lean",
        action="store_true",
        help="race few variants of each peer, with no SGLang and no prompt of thousands",
    )
    add("--ik-llama-server", type=Path, metavar="FILE", help="ik_llama.cpp's llama-server, to race")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="of the races that ran. By default docs/performance.svg, if all did and in full",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part {', '.join(unknown)}. There are: {', '.join(parts)}")
    if args.ik_llama_server and not os.access(args.ik_llama_server, os.X_OK):
        parser.error(f"{args.ik_llama_server} is not a program")
    args.parts = args.parts or parts
    if args.plot and not _PLOTTED & set(args.parts):
        parser.error(f"--plot needs one of: {', '.join(sorted(_PLOTTED))}")
    if not args.plot and not args.lean and set(args.parts) >= _PLOTTED:
        args.plot = Path("docs/performance.svg")  # a part must not replace the whole
    return args


def race(comparison, args, wanted):
    """Prints its tables, and returns each family's speed as a multiple of the best peer's."""
    entrants = comparison.entrants(comparison.model, args.lean, args.ik_llama_server)
    chosen = [each for each in entrants if wanted(each.name)]
    workloads, rounds = comparison.workloads_for(args.lean), args.rounds or comparison.rounds
    scores = serving.measure(chosen, comparison.model, workloads, rounds, comparison.shows_limit)
    serving.report(chosen, workloads, scores, comparison.baseline)
    return serving.against_best_peer(chosen, workloads, scores)


def main():
    args, results = arguments(), {}
    # Only a plot needs matplotlib, and its absence should show before the races, not after.
    plot = args.plot and importlib.import_module("ci.bench.plot")
    sys.stdout.reconfigure(line_buffering=True)
    unwind_on_signals()
    cpu = re.search(r"model name\s*: (.*)", CPU)
    print(machine := f"{cpu[1] if cpu else 'unknown CPU'}, {len(CORES)} cores")
    for part in args.parts:
        print(f"\n## {part}\n")

        def wanted(name, part=part):
            return not (args.skip and args.skip.search(f"{part} {name}"))

        if part in ALONE:
            ALONE[part](args, wanted)
        else:
            results[COMPARISONS[part].title] = race(COMPARISONS[part], args, wanted)
    if plot:
        plot.draw(results, machine, args.plot)


main()
