"""What LoRA costs: a server with adapters, busy and idle, against one without."""

import contextlib
import statistics
import tempfile
from pathlib import Path

from ci.bench.contenders import downloaded, ours
from ci.bench.workloads import ONE, SIXTEEN, WARM_UP
from tests.e2e.server import SMOLLM
from tests.models import adapters

_NAMES = "abcd"


def main(rounds):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        for seed, name in enumerate(_NAMES):
            adapters.write(downloaded(SMOLLM), Path(scratch, name), seed, spread=0.005, r=16)
        flags = "--enable-lora", "--max-loras", len(_NAMES), "--lora-modules"
        flags += tuple(f"{name}={scratch}/{name}" for name in _NAMES)
        plain, adapted = (
            servers.enter_context(ours(SMOLLM, "--kv-cache-memory-bytes", 1 << 30, *more).serving())
            for more in ((), flags)
        )
        cases = {
            "without LoRA": (plain, SMOLLM),
            "enabled but unused": (adapted, SMOLLM),
            "four adapters of rank 16": (adapted, list(_NAMES)),
        }
        for case in cases.values():
            WARM_UP.run(*case, 0)
        print("| clients | server | output tokens/s | against the first |\n|---|---|---|---|")
        for workload in (SIXTEEN, ONE):
            runs = [
                [workload.run(*case, seed) for case in cases.values()] for seed in range(rounds)
            ]
            for nth, name in enumerate(cases):
                speed = statistics.median(run[nth] for run in runs)
                ratio = statistics.median(run[nth] / run[0] for run in runs)
                print(f"| {workload.clients} | {name} | {speed:.1f} | {ratio:.2f} |")
