"""What one rank of a divided model holds, and what it exchanges in a step. It runs alone."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from atom_plugin.cli.meta_model import Rank
from atom_plugin.contract import Limits, Mesh
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source, load_model
from atom_plugin.models.model import Part
from ci.bench.comparisons import GRANITE
from tests.models.families import save
from tests.runner import Runner

# DeepSeek-V3's own, which its miniature has no room for.
HIDDEN, VOCABULARY = 7168, 129_280
DECODING = 256


def main():
    print("| granite on two ranks | resident, MiB | its share | ratio |\n|---|---|---|---|")
    half = Part(layers=range(read_fields(GRANITE)["num_hidden_layers"] // 2))
    for name, mesh, part in (
        ("expert ranks", Mesh(Rank(1, 2), ep_size=2), Part()),
        ("replicas that share experts", Mesh(replicas_group=Rank(1, 2), ep_size=2), Part()),
        ("stages", Mesh(), half),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            held, due = fresh.submit(_resident_and_due, mesh, part).result()
        print(f"| {name} | {held >> 20} | {due >> 20} | {held / due:.2f} |")

    print(
        f"\n| DeepSeek-V3, {DECODING} decoding | sums | MiB summed | MiB gathered | MiB handed on |"
    )
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "n_routed_experts": 16}
        sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 256}
        save(Path(folder), "deepseek_v3", **sizes)
        _print_traffic("16 expert ranks", folder, tp_size=16)
        _print_traffic("16 replicas that share experts", folder, tp_size=1, replicas=16)
        _print_traffic("the first of 2 stages of 8 ranks", folder, tp_size=8, layers=range(31))


def _resident_and_due(mesh, part):
    source, process = Source.at(GRANITE, read_fields(GRANITE)), psutil.Process()

    def anonymous():
        return process.memory_info().rss - process.memory_info().shared

    before, limits = anonymous(), Limits(2048, 256, 4096)
    model = load_model(source, torch.bfloat16, CpuBackend(), limits, mesh, part=part)
    held, due = anonymous() - before, 0
    for name, stored in source.index.items():
        if "layers." not in name or int(name.split(".")[2]) in model.layers:
            ranks = mesh.ep_size if "_linear." in name else mesh.tp_group.size
            due += stored.itemsize * stored.elements // ranks
    return held, due


class _Counting(Rank):
    """It counts elements, and exchanges nothing."""

    sums = summed = gathered = 0

    def all_reduce(self, x):
        self.sums, self.summed = self.sums + 1, self.summed + x.numel()
        return x

    def all_gather(self, x):
        self.gathered += x.numel() * self.size if self.size > 1 else 0
        return x.repeat(1, self.size)


def _print_traffic(name, folder, tp_size, replicas=1, layers=None):
    groups = _Counting(0, tp_size), _Counting(0, tp_size * replicas)
    mesh = Mesh(groups[0], groups[1] if replicas > 1 else None, ep_size=tp_size * replicas)
    own, part = DECODING // replicas, Part(layers=layers)
    runner = Runner(folder, CpuBackend(), torch.bfloat16, 32, own, part=part, mesh=mesh)
    model, config = runner.model, runner.model.family.config
    hidden = torch.cat(runner.hidden([[0]] * own, replica_tokens=[own] * replicas))
    if model.is_last:
        model.logits(hidden)
    per_state = 2 * HIDDEN / config["hidden_size"] / 2**20
    summed = sum(group.summed for group in groups) * per_state
    gathered = groups[0].gathered * 4 * VOCABULARY / config["vocab_size"] / 2**20
    handed_on = sum(each.numel() for each in model.handed_on(own).values()) * per_state
    sums = sum(group.sums for group in groups)
    print(f"| {name} | {sums} | {summed:.0f} | {gathered:.0f} | {handed_on:.1f} |")
