"""Measures the machine, us and our peers, prints the figures and draws the plot."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from ci.bench import memory, perplexity, plot, roofline, scaling, serving, sparse, speculation
from ci.bench.contenders import (
    CORES,
    CPU,
    SGLANG,
    US,
    VLLM,
    contenders,
    contenders_but_sglang,
    int8_contenders,
    unwind_on_signals,
)
from ci.bench.workloads import FIRST_TOKEN, LONG, ONE, SIXTEEN
from tests.e2e.server import SMOLLM

GRANITE, LARGER = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# Its name in the plot, its model, who takes part, in what, and how often.
COMPARISONS = {
    "dense": ("SmolLM2-135M", SMOLLM, contenders, (ONE, SIXTEEN, FIRST_TOKEN, LONG), 5),
    "moe": ("Granite MoE", GRANITE, contenders_but_sglang, (ONE, SIXTEEN), 3),
    "int8": ("SmolLM2-360M, INT8", LARGER, int8_contenders, (ONE, SIXTEEN), 3),
}


def schedulers():
    for host in (VLLM, SGLANG):
        subprocess.run([host / "python", "-m", "ci.bench.scheduler", "--rounds", "5"], check=True)


ALONE = {
    "roofline": roofline.main,
    "perplexity": lambda: perplexity.main(LARGER),
    "formats": lambda: perplexity.at_load(SMOLLM),
    "memory": memory.main,
    "scaling": scaling.main,
    "sparse": sparse.main,
    "speculation": speculation.main,
    "scheduler": schedulers,
}


def main():
    parts = [*COMPARISONS, *ALONE]
    parser = argparse.ArgumentParser(
        prog="ci/benchmark", description=__doc__, epilog="For a GPU, see `ci/benchmark gpu --help`."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default: {' '.join(parts)}")
    parser.add_argument("--rounds", type=int, help="by default 5, or 3 for the larger models")
    parser.add_argument("--skip", type=re.compile, metavar="REGEX", help="of 'PART server name'")
    parser.add_argument("--plot", type=Path, default=Path("docs/performance.svg"), metavar="FILE")
    args, results = parser.parse_args(), {}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part {', '.join(unknown)}. There are: {', '.join(parts)}")
    sys.stdout.reconfigure(line_buffering=True)
    unwind_on_signals()
    cpu = re.search(r"model name\s*: (.*)", CPU)
    print(machine := f"{cpu[1] if cpu else 'unknown CPU'}, {len(CORES)} cores")
    for part in args.parts or parts:
        print(f"\n## {part}\n")
        if part in ALONE:
            ALONE[part]()
            continue
        name, model, entrants, workloads, rounds = COMPARISONS[part]
        chosen = [
            e for e in entrants(model) if not (args.skip and args.skip.search(f"{part} {e.name}"))
        ]
        scores = serving.measure(chosen, model, workloads, args.rounds or rounds)
        best = serving.report(chosen, workloads, scores)
        if US in best:
            results[name] = best
    if len(results) == len(COMPARISONS):  # or it would replace a whole plot with a part
        plot.draw(results, machine, args.plot)


main()
