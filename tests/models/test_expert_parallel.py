"""Whole experts on each rank, within a replica and across replicas, with no host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_plugin.contract import Mesh
from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from tests.models.families import TOKENS, save
from tests.models.test_families import check, thread_group
from tests.runner import Runner

EIGHT = {"num_local_experts": 8}
WITH_EXPERTS = {
    **dict.fromkeys(["mixtral", "granitemoe", "gpt_oss", "minimax_m2"], EIGHT),
    "qwen3_moe": {"num_experts": 8},
    **{family: {} for family in ("glm4_moe", "deepseek_v2", "glm_moe_dsa")},
}


class Deployment:
    """Each rank is a thread."""

    def __init__(self, folder, tp_size, replicas, ep_size, dtype=torch.float32, fields=None):
        ranks = [rank for _ in range(replicas) for rank in thread_group(tp_size)]
        across = thread_group(len(ranks)) if replicas > 1 else [None] * len(ranks)
        self.runners = [
            Runner(folder, CpuBackend(), dtype, fields=fields, mesh=Mesh(*groups, ep_size))
            for groups in zip(ranks, across, strict=True)
        ]

    def logits(self, prompts, chunk):
        """Of each replica's prompt. One whose prompt is shorter goes on to serve the others."""

        def run(runner):
            runner.reset()
            model, logits = runner.model, []
            for start in range(0, max(map(len, prompts)), chunk):
                pieces = [prompt[start : start + chunk] for prompt in prompts]
                own, counts = pieces[model.build.mesh.replica], list(map(len, pieces))
                if own:
                    logits.append(model.logits(*runner.hidden([own], replica_tokens=counts)))
                else:
                    model.serve_other_replicas(counts)
            return torch.cat(logits) if logits else None

        with ThreadPoolExecutor(len(self.runners)) as pool:
            return list(pool.map(run, self.runners))[:: len(self.runners) // len(prompts)]


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_ranks_of_one_replica_match_transformers(tmp_path, family):
    save(tmp_path, family, **WITH_EXPERTS[family])
    check(tmp_path, *Deployment(tmp_path, tp_size=2, replicas=1, ep_size=2).logits([TOKENS], 130))


@pytest.mark.parametrize(
    "family, as_published, tp_size, ep_size",
    [
        ("granitemoe", True, 1, 2),
        ("mixtral", False, 1, 1),
        ("gpt_oss", True, 2, 2),
        ("glm_moe_dsa", True, 2, 4),
    ],
)
def test_replicas_match_transformers_whatever_the_other_runs(
    tmp_path, family, as_published, tp_size, ep_size
):
    save(tmp_path, family, as_published=as_published, **WITH_EXPERTS[family])
    deployment = Deployment(tmp_path, tp_size, replicas=2, ep_size=ep_size)
    beside_an_idle_one, _ = deployment.logits([TOKENS, []], 130)
    check(tmp_path, beside_an_idle_one)
    assert torch.equal(deployment.logits([TOKENS, TOKENS[::-3]], 37)[0], beside_an_idle_one)
    assert torch.equal(deployment.logits([TOKENS[5:9], TOKENS], 37)[1], beside_an_idle_one)


@pytest.mark.parametrize(
    "family, method", [("granitemoe", "atom_w4a8"), ("deepseek_v2", "atom_int8")]
)
def test_experts_that_are_quantised_at_load(tmp_path, family, method):
    fields = read_fields(str(save(tmp_path, family, **WITH_EXPERTS[family], n_shared_experts=1)))
    fields["quantization_config"] = {"quant_method": method}
    check_two_replicas_against_one(tmp_path, fields)


def check_two_replicas_against_one(folder, fields=None):
    """Only the order of a sum differs, but now and then that moves an input across a step."""
    wanted = Runner(folder, CpuBackend(), torch.float32, fields=fields).logits(TOKENS[:9])
    found, _ = Deployment(folder, 1, 2, 2, fields=fields).logits([TOKENS[:9], TOKENS[:2]], 9)
    assert (found - wanted).abs().amax(-1).median() < 1e-3


def test_a_size_that_does_not_divide_the_experts(tmp_path):
    with pytest.raises(AtomError, match=r"7 experts cannot be dealt to 2 ranks.* can: 1, 7$"):
        Deployment(save(tmp_path, "mixtral"), tp_size=2, replicas=1, ep_size=2)
