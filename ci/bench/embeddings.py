"""Tokens embedded a second, by us and by vLLM's CPU build. SmolLM2 stands in for the model."""

import contextlib
import statistics
from dataclasses import replace

from ci.bench.contenders import HAS_BF16, ours, vllm_cpu
from ci.bench.workloads import TEXTS
from tests.e2e.server import SMOLLM

_POOLING = "--runner", "pooling"


def main(rounds, lean):
    dtype = "bfloat16" if HAS_BF16 else "float32"
    modes = [("--enforce-eager",), ()][: 1 if lean else 2]
    peers = [vllm_cpu(SMOLLM, "vllm-cpu", dtype, *_POOLING, *mode) for mode in modes]
    everyone = [ours(SMOLLM, *_POOLING, "--kv-cache-memory-bytes", 1 << 30), *peers]
    with contextlib.ExitStack() as servers:
        for each in everyone:
            replace(TEXTS, requests_each=8).run(servers.enter_context(each.serving()), SMOLLM, 0)
        runs = [[TEXTS.run(each, SMOLLM, seed) for each in everyone] for seed in range(rounds)]
    print(f"| server | tokens/s, on {TEXTS.name} | ours / theirs |\n|---|---|---|")
    for nth, each in enumerate(everyone):
        speed = statistics.median(run[nth] for run in runs)
        ratio = statistics.median(run[0] / run[nth] for run in runs)
        print(f"| {each.name} | {speed:.0f} | {ratio:.2f} |")
