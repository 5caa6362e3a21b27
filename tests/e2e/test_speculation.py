"""Every method of speculation under the host, against the same model served without it."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.conftest import HOST
from tests.e2e import scheduling_checks as scheduling
from tests.e2e import speculation_checks as checks
from tests.e2e.server import Server, refusal
from tests.models.families import SMALL
from tests.speculation import heads

pytestmark = pytest.mark.slow

_rng = random.Random(0)
_START = [_rng.randrange(3, 200) for _ in range(36)]
PROMPTS = [_START + [_rng.randrange(3, 200) for _ in range(24)] for _ in range(5)]
SHORT_STEPS = {"context": 192, "chunk": 48}


@dataclass
class Target:
    folder: Path
    model: torch.nn.Module
    requests: list
    expected: list
    sequences: list  # each prompt with its greedy reply
    kv_tokens: int = 352

    def server(self, *args, env=checks.ALWAYS_DRAFT, **options):
        options |= {"kv_tokens": self.kv_tokens, **SHORT_STEPS}
        return Server(model=str(self.folder), dtype="bfloat16", args=args, env=env, **options)


def served_plainly(folder, family, sizes=(), **options):
    model = heads.save_target(folder, family, eos_token_id=2, **dict(sizes))
    with Server(model=str(folder), dtype="bfloat16", context=192, **options) as server:
        assert server.active["speculation"] == "none"
        requests = checks.varied(PROMPTS, server, regex="[a-m]{25,30}")
        sequences = [each + server.generate(each, 40).tokens for each in PROMPTS]
        return Target(folder, model, requests, checks.replies(server, requests), sequences)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Latent attention, an indexer and experts."""
    return served_plainly(tmp_path_factory.mktemp("deepseek"), "deepseek_v32")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Half of its layers have a window, so the hosts keep two block tables."""
    target = served_plainly(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss")
    if HOST == "vllm":  # Each group of layers takes blocks of its own, and a draft adds groups.
        target.kv_tokens = 896
    return target


def check(target, server, method, least_accepted):
    assert server.active["speculation"] == method
    replies = server, target.requests, target.expected
    scheduling.until_preempted(server, checks.check_same_replies, *replies)
    drafted, accepted = checks.acceptance(server, PROMPTS[3], 40)
    assert least_accepted <= accepted <= drafted


def trained(head, target):
    return head.learn(target.sequences, first=len(PROMPTS[0]))


@pytest.mark.parametrize("overlap", [True, False])
def test_a_draft_model(gpt_oss, overlap):
    """The target itself, or in 8 bits, which a random model does not take well."""
    quantisation, least_accepted = (None, 27) if overlap else ("atom_int8", 3)
    flags = checks.flags("draft_model", gpt_oss.folder, quantisation=quantisation, overlap=overlap)
    with gpt_oss.server(*flags) as server:
        check(gpt_oss, server, "draft_model", least_accepted)


def test_eagle3(gpt_oss, tmp_path):
    head = trained(heads.Eagle3(gpt_oss.model, own_size=SMALL["vocab_size"] - 9), gpt_oss)
    with gpt_oss.server(*checks.flags("eagle3", head.save(tmp_path))) as server:
        check(gpt_oss, server, "eagle3", least_accepted=12)


@pytest.mark.parametrize("overlap", [True, False])
def test_mtp(deepseek, tmp_path, overlap):
    shutil.copytree(deepseek.folder, tmp_path, dirs_exist_ok=True)
    trained(heads.Mtp(deepseek.model), deepseek).save(tmp_path)
    target = Target(**vars(deepseek) | {"folder": tmp_path})
    with target.server(*checks.flags("mtp", overlap=overlap)) as server:
        check(target, server, "mtp", least_accepted=12)


@pytest.mark.parametrize("family, overlap", [("qwen3_next", True), ("qwen3_5_text", False)])
def test_mtp_over_recurrent_state(tmp_path, family, overlap):
    # A small state makes small blocks, which a reply outgrows.
    target = served_plainly(tmp_path, family, {"linear_key_head_dim": 8})
    trained(heads.QwenMtp(target.model), target).save(tmp_path)
    target.kv_tokens = 576 if HOST == "vllm" else 352
    with target.server(*checks.flags("mtp", overlap=overlap), is_hybrid=True) as server:
        check(target, server, "mtp", least_accepted=12)


def test_eagle(deepseek, tmp_path):
    head = trained(heads.Eagle(deepseek.model), deepseek).save(tmp_path)
    with deepseek.server(*checks.flags("eagle", head, overlap=False)) as server:
        check(deepseek, server, "eagle", least_accepted=12)


def test_ngram_with_adaptive_drafts(deepseek):
    with deepseek.server(*checks.flags("ngram", drafts=9), env={}) as server:
        check(deepseek, server, "ngram", least_accepted=0)
        assert "atom: drafts adapt" in server.log


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_two_ranks_and_a_quantised_target(tmp_path, method):
    folder, fp8 = tmp_path / "target", ("--quantization", "atom_fp8")
    target = served_plainly(folder, "glm4_moe", ranks=2, args=fp8)
    if method == "mtp":
        trained(heads.Mtp(target.model), target).save(folder)
    draft = shutil.copytree(folder, tmp_path / "draft") if method == "draft_model" else None
    with target.server(*checks.flags(method, draft), *fp8, ranks=2) as server:
        assert server.active["weights"] == "fp8"
        check(target, server, method, least_accepted=8)


def test_nan_and_preemption_with_drafts_in_flight(tmp_path):
    model, requests = scheduling.tiny_checkpoint(tmp_path), scheduling.mixed_requests(20)
    options = {"context": 384, "chunk": 48, "kv_tokens": 512, "env": checks.ALWAYS_DRAFT}
    with Server(model=model, args=checks.flags("ngram"), **options) as server:
        assert server.active["speculation"] == "ngram"
        crowded = scheduling.generate_under_pressure(server, requests, preemptions=2)
        counters = server.metrics()
        assert counters[scheduling.ZEROED] > counters[scheduling.STALE]  # several a step
        assert crowded == [server.generate(**request) for request in requests]
        scheduling.check_nan_fails_alone(server)


def test_a_checkpoint_that_lost_its_mtp_layer_is_refused(deepseek):
    line = refusal(model=str(deepseek.folder), args=checks.flags("mtp"))
    assert "the checkpoint has no MTP layer" in line
