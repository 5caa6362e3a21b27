"""The model with no host, against what this machine can do. Usage: python -m ci.bench.roofline"""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.interface import Projection
from atom_plugin.models.config_file import read_fields
from atom_plugin.weights.files import locate
from atom_plugin.weights.index import index_files
from tests.e2e.server import SMOLLM
from tests.runner import Runner

PREFILL = 2048


def seconds(call, repeats):
    def once():
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def layer_products(backend, fields):
    """One layer's four products on a prompt, and their floating-point operations."""
    hidden, inner = fields["hidden_size"], fields["intermediate_size"]
    qkv = hidden + 2 * fields["num_key_value_heads"] * fields["head_dim"]
    calls, operations = [], 0
    for inputs, outputs, parts in (
        (hidden, qkv, 1),
        (hidden, hidden, 1),
        (hidden, inner, 2),
        (inner, hidden, 1),
    ):
        weights = [Projection(torch.randn(outputs, inputs).bfloat16() / 30) for _ in range(parts)]
        op = (backend.linear if parts == 1 else backend.gated_linear)(*weights)
        calls.append((op, *(torch.randn(PREFILL, n).bfloat16() for n in (outputs, inputs))))
        operations += 2 * PREFILL * inputs * outputs * parts
    return lambda: [op(out, x) for op, out, x in calls], operations


def measure(rounds=5):
    """Medians over rounds, each of which measures a limit and then our share of it."""
    torch.set_num_threads(1)
    backend = CpuBackend()
    runner = Runner(SMOLLM, backend, torch.bfloat16, sequences=1)
    weight_bytes = sum(2 * each.elements for each in index_files(locate(SMOLLM)).values())
    products, operations = layer_products(backend, read_fields(SMOLLM))
    token, found = torch.tensor([5]), []
    runner.hidden([list(range(128))])
    runner.hidden([[5]])  # The plan stays at this step, which is then run again and again.
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("limits.c"), f"{scratch}/limits"
        subprocess.run(
            ["gcc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        for _ in range(rounds):
            bandwidth, peak = map(float, subprocess.check_output([program]).split())
            step = seconds(lambda: runner.model.logits(runner.model.forward(token)), 50)
            rates = weight_bytes / step / 1e9, operations / seconds(products, 7) / 1e9
            found.append((bandwidth, peak, *rates, rates[0] / bandwidth, rates[1] / peak))
    return [statistics.median(column) for column in zip(*found, strict=True)]


def main():
    bandwidth, peak, read, multiplied, *shares = measure()
    print("| model only | ours | the machine's limit | share |\n|---|---|---|---|")
    print(f"| one decode step, GB/s | {read:.1f} | {bandwidth:.1f} | {shares[0]:.0%} |")
    print(f"| prefill products, GFLOP/s | {multiplied:.0f} | {peak:.0f} | {shares[1]:.0%} |")


if __name__ == "__main__":
    main()
