"""The stream on several GPUs: a sum comes back as a new tensor, or fused with the next norm."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_plugin.kernels.aiter.all_reduce import AiterAllReduceNorm
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases
from atom_plugin.models.model import Part
from tests import oracle
from tests.gpu.stand_ins.all_reduce import CustomAllreduce, OfPypi, WithoutKernel
from tests.models.families import TOKENS, save
from tests.models.test_families import ThreadRanks
from tests.runner import Runner


class GpuRanks(ThreadRanks):
    kind = CustomAllreduce

    def all_reduce(self, x):
        total = sum(self._exchange(x))
        x.fill_(torch.nan)  # nothing may take it for the sum
        return total

    def all_reduce_norm(self, like):
        self.communicator = self.kind(self)
        return AiterAllReduceNorm(self.communicator, self.all_reduce, like)


def on_ranks(size, work):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [GpuRanks(rank, parts, barrier) for rank in range(size)]))


@pytest.mark.parametrize("family, fused_a_block", [("llama", 2), ("gemma2", 0), ("minimax_m2", 2)])
def test_only_small_steps_are_fused(tmp_path, family, fused_a_block):
    save(tmp_path, family)
    tokens, layers = TOKENS[:93], len(oracle.load(tmp_path).model.layers)

    def work(ranks):
        runner = Runner(tmp_path, ReferenceBackend(), torch.float16, ranks=ranks)
        return runner.logits(tokens, chunk=90), ranks.communicator.tokens

    (found, fused), (other, _) = on_ranks(2, work)
    assert fused == [80] + [3] * fused_a_block * layers and torch.equal(found, other)
    alone = Runner(tmp_path, ReferenceBackend(), torch.float16).logits(tokens, chunk=90)
    assert cases.error([found], [alone]) < cases.TOLERANCE[torch.bfloat16]


def test_a_stage_hands_on_the_fused_kernels_residual(tmp_path):
    def hidden(ranks):
        first = Part(layers=range(1))
        runner = Runner(tmp_path, ReferenceBackend(), torch.float16, ranks=ranks, part=first)
        return runner.hidden([TOKENS[:3]])[0]

    save(tmp_path, "llama")
    assert cases.error(on_ranks(2, hidden)[:1], [hidden(None)]) < cases.TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("size, width, most", [(8, 7168, 9), (4, 8192, 15), (2, 7168, 80)])
def test_it_stays_within_the_one_stage_kernel(size, width, most):
    like = torch.empty(width, dtype=torch.bfloat16)
    assert on_ranks(size, lambda ranks: ranks.all_reduce_norm(like).most_tokens) == [most] * size


@pytest.mark.parametrize(
    "kinds, width, reasons",
    [
        ([CustomAllreduce, WithoutKernel], 64, ["on another rank", "times what is allowed"]),
        ([OfPypi] * 2, 64, ["use_1stage"] * 2),
        ([CustomAllreduce] * 2, 16384, ["no rows of 16384"] * 2),
        ([CustomAllreduce] * 3, 64, ["2, 4 or 8"] * 3),
    ],
)
def test_every_rank_does_without_it_if_one_must(kinds, width, reasons):
    def work(ranks):
        ranks.kind = kinds[ranks.rank]
        with pytest.raises(Unsupported, match=reasons[ranks.rank]):
            ranks.all_reduce_norm(torch.empty(width, dtype=torch.bfloat16))

    on_ranks(len(kinds), work)
