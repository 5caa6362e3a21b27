"""The model with no host, against what this machine can do. Usage: python -m ci.bench.roofline"""

import statistics
import time
from typing import NamedTuple

import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.interface import Projection
from atom_plugin.models.config_file import read_fields
from atom_plugin.weights.files import locate
from atom_plugin.weights.index import index_files
from ci.bench import limits
from ci.bench.formats import BF16, FORMATS, fields_in
from ci.bench.workloads import DECODE, PROMPT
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


def measure(rounds):
    """Medians over rounds, each of which measures a limit and then our share of it."""
    torch.set_num_threads(1)
    backend = CpuBackend()
    runner = Runner(SMOLLM, backend, torch.bfloat16, sequences=1)
    weight_bytes = sum(2 * each.elements for each in index_files(locate(SMOLLM)).values())
    products, operations = layer_products(backend, read_fields(SMOLLM))
    token, found = torch.tensor([5]), []
    runner.hidden([list(range(128))])
    runner.hidden([[5]])  # The plan stays at this step, which is then run again and again.
    with limits.meter() as meter:
        for _ in range(rounds):
            bandwidth, peak, _ = meter()
            step = seconds(lambda: runner.model.logits(runner.model.forward(token)), 50)
            rates = weight_bytes / step / 1e9, operations / seconds(products, 7) / 1e9
            found.append((bandwidth, peak, *rates, rates[0] / bandwidth, rates[1] / peak))
    return _medians(found)


def main(rounds=5):
    bandwidth, peak, read, multiplied, *shares = measure(rounds)
    print("| model only | ours | the machine's limit | share |\n|---|---|---|---|")
    print(f"| one decode step, GB/s | {read:.1f} | {bandwidth:.1f} | {shares[0]:.0%} |")
    print(f"| prefill products, GFLOP/s | {multiplied:.0f} | {peak:.0f} | {shares[1]:.0%} |")


class Weighing(CpuBackend):
    """Counts the bytes of the panels that it packs, all of which a dense model's step reads."""

    packed_bytes = 0

    def linear(self, *arguments, **options):
        return self._counted(super().linear(*arguments, **options))

    def gated_linear(self, *arguments, **options):
        return self._counted(super().gated_linear(*arguments, **options))

    def vocabulary(self, *arguments, **options):
        return self._counted(super().vocabulary(*arguments, **options))

    def _counted(self, op):
        self.packed_bytes += op.weights.bytes
        return op


class _Round(NamedTuple):
    decode_rate: float  # tokens/s
    bandwidth_share: float
    prompt_rate: float
    arithmetic_rate: float  # GOP/s


class _InFormat:
    def __init__(self, model, name):
        backend, fields = Weighing(), fields_in(model, name)
        self._runner = Runner(model, backend, torch.bfloat16, PROMPT.tokens_in, 1, fields=fields)
        self.packed_bytes = backend.packed_bytes
        self._operations = limits.Costs.of(fields).operations(0, PROMPT.tokens_in)
        self._prompt(PROMPT.tokens_in)  # so that no round pays for page faults

    def timed(self, machine):
        prompt = seconds(lambda: self._prompt(PROMPT.tokens_in), 1)
        self._prompt(DECODE.tokens_in)
        self._runner.hidden([[5]])  # The plan stays at this step.
        model, token = self._runner.model, torch.tensor([5])
        step = seconds(lambda: model.logits(model.forward(token)), 15)
        return _Round(
            decode_rate=1 / step,
            bandwidth_share=self.packed_bytes / step / 1e9 / machine.bandwidth,
            prompt_rate=PROMPT.tokens_in / prompt,
            arithmetic_rate=self._operations / prompt / 1e9,
        )

    def _prompt(self, tokens):
        self._runner.reset()
        (hidden,) = self._runner.hidden([list(range(1000, 1000 + tokens))])
        self._runner.model.logits(hidden[-1:])


def formats(model, rounds, wanted):
    """The formats take turns, each after a new measure of the machine. The head must be tied."""
    loaded = {name: _InFormat(model, name) for name in filter(wanted, FORMATS)}
    torch.set_num_threads(1)
    found, machines = {name: [] for name in loaded}, []
    with limits.meter() as meter:
        for _ in range(rounds):
            for name, each in loaded.items():
                machines.append(meter())
                found[name].append(each.timed(machines[-1]))
    medians = {name: _Round(*_medians(their_rounds)) for name, their_rounds in found.items()}
    print("| model only | packed, MB | decoding, tokens/s | share of the bandwidth", end=" ")
    print(f"| {PROMPT.name}, tokens/s | its GOP/s | against bf16 |\n{'|---' * 7}|")
    for name, each in medians.items():
        gain = f"{each.prompt_rate / medians[BF16].prompt_rate:.2f}" if BF16 in medians else ""
        print(f"| {name} | {loaded[name].packed_bytes / 1e6:.0f} | {each.decode_rate:.1f}", end=" ")
        print(f"| {each.bandwidth_share:.0%} | {each.prompt_rate:.0f}", end=" ")
        print(f"| {each.arithmetic_rate:.0f} | {gain} |")
    limit = "\nThe machine: {:.1f} GB/s, {:.0f} GFLOP/s, and {:.0f} GOP/s on 8-bit inputs."
    print(limit.format(*_medians(machines)))


def _medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


if __name__ == "__main__":
    main()
