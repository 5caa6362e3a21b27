"""GLM-5 in miniature as it is deployed: on two ranks, quantised, with a very long context."""

import re

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from tests.conftest import HOST
from tests.e2e import scheduling_checks as checks
from tests.e2e import speculation_checks as speculation
from tests.e2e.server import SMOLLM, Server, launcher
from tests.models.families import save
from tests.quantised import with_quark
from tests.quantised.models import PROMPTS, recorded
from tests.runner import Runner
from tests.speculation import heads


def check_repeats(server, prompt):
    assert (server.active["backend"], server.active["model"]) == ("cpu", "GlmMoeDsa")
    first, second = (server.generate(prompt, 12) for _ in range(2))
    assert first == second and second.cached_tokens >= len(prompt) - 32 > first.cached_tokens


def check_preemption_changes_nothing(server):
    requests = checks.mixed_requests(16)
    crowded = checks.generate_under_pressure(server, requests, preemptions=1)
    assert crowded == [server.generate(**request) for request in requests]


def pressured(folder, **options):
    return Server(model=str(folder), ranks=2, context=512, chunk=48, kv_tokens=640, **options)


@pytest.mark.parametrize("cache", [pytest.param("auto", marks=pytest.mark.slow), "fp8"])
def test_two_ranks_repeat_themselves(tmp_path, cache):
    target = heads.save_target(tmp_path, "glm_moe_dsa", vocab_size=2003)
    heads.Mtp(target).randomise().save(tmp_path)
    args = (
        "--kv-cache-dtype",
        cache,
        *(speculation.flags("mtp", drafts=2) if cache == "fp8" else ()),
    )
    with pressured(tmp_path, dtype="bfloat16", args=args, env=speculation.ALWAYS_DRAFT) as server:
        assert "atom: the ranks sum through shared memory" in server.log
        assert server.active["speculation"] == ("mtp" if cache == "fp8" else "none")
        check_repeats(server, checks.prompt(420))
        check_preemption_changes_nothing(server)
        if cache != "fp8":
            checks.check_steady_decode_changes_no_token(server)


@pytest.mark.slow
def test_in_quark_mxfp4():
    folder = with_quark.written() / "glm-mxfp4"
    wanted = recorded(folder)[0].view(len(PROMPTS), len(PROMPTS[0]), -1)
    with pressured(folder, dtype="float32") as server:
        check_repeats(server, checks.prompt(420))
        errors = []
        for prompt, rows in zip(PROMPTS, wanted, strict=True):
            server.generate(prompt[:100], 1)
            output = server.generate(prompt, 1)
            assert output.cached_tokens >= 96 and output.tokens == [rows[-1].argmax()]
            found = torch.tensor(launcher().prompt_logprobs(server, prompt))
            errors.append((found - rows[range(len(found)), prompt[1:]]).abs())
        # Now and then an input falls on the other side of one of FP4's steps.
        assert torch.cat(errors).median() < 1e-4
        check_preemption_changes_nothing(server)


@pytest.mark.slow
def test_the_settings_of_the_report(tmp_path):
    """ROCm/ATOM#1707. Scores for a whole chunk would take 64 GiB at the limit, and 2 GiB here."""
    one_indexer = {"index_topk_freq": 4, "index_skip_topk_offset": 1}
    smaller = {"vocab_size": 2003, "index_n_heads": 4, **one_indexer}
    save(tmp_path, "glm_moe_dsa", max_position_embeddings=2**20, **smaller)
    with Server(
        model=str(tmp_path), ranks=2, dtype="bfloat16", context=2**20, chunk=16384
    ) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2**20
        before = peak_memory(server.engine())
        check_repeats(server, checks.prompt(33_588))
        assert peak_memory(server.engine()) - before < 512 << 20


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10


@pytest.mark.slow
@pytest.mark.parametrize("name, stored", [("atom_int8", "int8"), ("atom_w4a8", "int4")])
def test_integers_at_load_with_an_fp8_cache(name, stored):
    fields = read_fields(SMOLLM) | {"quantization_config": {"quant_method": name}}
    runner = Runner(SMOLLM, CpuBackend(), torch.bfloat16, fields=fields, fp8_cache=True)
    prompt, args = checks.prompt(100), ("--quantization", name, "--kv-cache-dtype", "fp8")
    ((tokens, logprobs),) = runner.greedy([prompt], lambda tokens: len(tokens) == 20)
    with Server(args=args) as server:
        assert server.active["model"] == "Llama" and stored in server.active["weights"]
        miss, hit = (server.generate(prompt, 20) for _ in range(2))
    assert miss == hit and hit.cached_tokens
    assert (hit.tokens, hit.logprobs) == (tokens, logprobs)


@pytest.mark.slow
def test_twice_as_many_tokens_fit_an_fp8_cache(tmp_path):
    """In the same memory, which is what the host budgets for a token."""
    save(tmp_path, "glm_moe_dsa", max_position_embeddings=2**16)
    budget = {"vllm": ("--kv-cache-memory-bytes", str(2**28)), "sglang": ()}[HOST]
    sizes = []
    for cache in ("auto", "fp8"):
        with Server(
            model=str(tmp_path), dtype="bfloat16", args=(*budget, "--kv-cache-dtype", cache)
        ) as server:
            assert server.active["model"] == "GlmMoeDsa"
            sizes.append(bytes_per_token(server.log))
    least = 2 * (4 * (40 + 12) + 3 * 20)  # four latents, and three indexers' keys
    assert sizes == pytest.approx([least, least / 2], rel=0.01)


def bytes_per_token(log):
    if HOST == "vllm":
        return 2**28 / int(re.search(r"KV cache size: ([\d,]+) tokens", log)[1].replace(",", ""))
    gib = float(re.search(r"atom: the KV cache may take ([\d.]+) GiB", log)[1])
    return gib * 2**30 / int(re.search(r"max_total_num_tokens=(\d+)", log)[1])
