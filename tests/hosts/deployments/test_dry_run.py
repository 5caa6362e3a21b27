"""What a dry run says of flags, memory and kernels, under the installed host."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import HOST
from tests.e2e import speculation_checks
from tests.hosts.deployments.conftest import RANKS, errors
from tests.models.families import save
from tests.models.test_checkpoint import UP, rewrite
from tests.speculation import heads

pytestmark = pytest.mark.slow

LLAMA = "llama-3.1-8b"
CONTEXT, FRACTION, ATTENTION, OVERLAP = {
    "vllm": (
        "--max-model-len",
        "--gpu-memory-utilization",
        "--attention-backend ROCM_AITER_FA",
        "--enable-dbo",
    ),
    "sglang": (
        "--context-length",
        "--mem-fraction-static",
        "--attention-backend aiter",
        "--enable-two-batch-overlap",
    ),
}[HOST]


def test_the_command_prints_only_its_json(folder_of):
    command = [Path(sys.executable).with_name("atom-plugin"), "doctor", folder_of(LLAMA), "--json"]
    command += ["--gpu", "r9700", "--", "--plugin", "atom", CONTEXT, "4096", "--api-key", "hidden"]
    run = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert run.returncode == 0 and report["ok"] and report["findings"] == []
    assert report["model"]["ours"] and report["backend"]["isa"] == "gfx1201"
    assert report["flags"] == dict.fromkeys(["--plugin", CONTEXT, "--api-key"], "accepted")
    assert report["memory_per_rank"]["total_gib"] == 32
    assert report["kernels"]["linear"] == "triton" and "gfx1201" in str(report["kernel_notes"])
    assert "hidden" not in run.stdout + run.stderr


def test_memory_follows_the_flags(dry_run, folder_of):
    flags = f"{RANKS} 2 {FRACTION} 0.5 --kv-cache-dtype fp8"
    memory = dry_run(folder_of(LLAMA), "mi300x", flags).facts["memory_per_rank"]
    parameters = 8_030_261_248 / 2  # The ranks divide the embedding too.
    assert memory["weights_gib"] == pytest.approx(2 * parameters / 2**30, rel=0.02)
    assert memory["kv_bytes_per_token"] == 32 * 4 * 2 * 128
    assert memory["weights_gib"] + memory["buffers_gib"] + memory["kv_gib"] == pytest.approx(
        96, abs=0.02
    )
    assert memory["kv_tokens"] == pytest.approx(memory["kv_gib"] * 2**30 / 32768, rel=0.001)


def drafting(method, model=None):
    return shlex.join(speculation_checks.flags(method, model, overlap=HOST == "sglang"))


def test_an_eagle3_head_counts_in_the_memory(dry_run, folder_of):
    folder, head = folder_of(LLAMA), folder_of("llama-3.1-8b-eagle3")
    plain = dry_run(folder, "mi300x").facts["memory_per_rank"]
    report = dry_run(folder, "mi300x", drafting("eagle3", head))
    assert report.findings == [] and report.facts["model"]["speculation"] == "eagle3"
    memory = report.facts["memory_per_rank"]
    # Its fc, attention over inputs twice as wide, an MLP, and a vocabulary of its own.
    parameters = 4096 * (3 * 4096 + 2 * 6144 + 4096 + 3 * 14336 + 32000)
    angles = 131072 * 128 * 4
    grown = memory["weights_gib"] - plain["weights_gib"]
    assert grown == pytest.approx((2 * parameters + angles) / 2**30, abs=0.03)
    assert memory["kv_bytes_per_token"] == plain["kv_bytes_per_token"] * 33 / 32


def test_an_eagle3_head_for_another_model(dry_run, folder_of):
    head = folder_of("llama-3.1-8b-eagle3", hidden_size=2048)
    (cause,) = errors(dry_run(folder_of(LLAMA), "mi300x", drafting("eagle3", head)))
    assert "hidden_size of 2048, and its target has 4096" in cause


def test_a_config_that_declares_no_mtp_layer(dry_run, folder_of):
    folder = folder_of("deepseek-r1", num_hidden_layers=4, num_nextn_predict_layers=0)
    (cause,) = errors(dry_run(folder, "mi300x", drafting("mtp")))
    assert "no MTP layer" in cause


def test_the_mtp_layer_is_looked_for_among_the_real_tensors(dry_run, tmp_path):
    head = heads.Mtp(heads.save_target(tmp_path, "deepseek_v3", num_nextn_predict_layers=1))
    flags = f"--dtype bfloat16 {drafting('mtp')}"
    (cause,) = errors(dry_run(tmp_path, "mi300x", flags))
    assert "the checkpoint has no MTP layer" in cause
    report = dry_run(head.save(tmp_path), "mi300x", flags)
    assert report.ok, errors(report)
    assert report.facts["memory_per_rank"]["kv_bytes_per_token"] == (heads.LAYERS + 1) * 52 * 2


def test_every_flag_gets_its_outcome_past_the_first_refusal(dry_run, folder_of):
    flags = f"{RANKS} 2 {OVERLAP} {ATTENTION} --no-such-flag --dtype float7 --cpu-offload-gb 1"
    report = dry_run(folder_of("qwen3-235b-fp8"), "mi300x", flags)
    refused = [OVERLAP, "--no-such-flag", "--dtype", "--cpu-offload-gb"]
    assert report.facts["flags"] == {
        RANKS: "accepted",
        "--attention-backend": "no effect: attention runs on our kernels",
        **dict.fromkeys(refused, "refused"),
    }
    assert all(flag in " ".join(errors(report)) for flag in refused)
    assert report.facts["model"]["ours"] and "memory_per_rank" not in report.facts


def test_a_size_that_does_not_divide(dry_run, folder_of):
    report = dry_run(folder_of(LLAMA), "mi300x", f"{RANKS} 3 {CONTEXT} 4096")
    (cause,) = errors(report)
    assert RANKS in cause and "32" in cause
    assert report.facts["flags"] == {RANKS: "refused", CONTEXT: "accepted"}


def test_more_ranks_than_cards(dry_run, folder_of):
    report = dry_run(folder_of(LLAMA), "mi300x", f"{RANKS} 16")
    assert RANKS in str(errors(report)) or "16 ranks need" in str(errors(report))


def test_a_model_that_does_not_fit(dry_run, folder_of):
    (cause,) = errors(dry_run(folder_of("deepseek-r1"), "mi300x", f"{RANKS} 2"))
    assert "the model does not fit" in cause and "2 ranks" in cause


def test_a_context_that_does_not_fit(dry_run, folder_of):
    report = dry_run(folder_of(LLAMA), "mi300x", f"{FRACTION} 0.12")
    (finding,) = report.findings
    assert "131072 tokens does not fit" in finding.cause
    assert report.ok == (HOST == "sglang")  # which lowers the limit, where vLLM stops


def test_a_faulty_config_blames_no_flag(dry_run, folder_of):
    report = dry_run(folder_of(LLAMA, rms_norm_eps=-1.0), "mi300x", f"{RANKS} 2")
    (cause,) = errors(report)
    assert "rms_norm_eps" in cause and report.facts["flags"] == {RANKS: "not checked"}
    assert not report.facts["model"]["ours"]


def test_an_architecture_that_nobody_has(dry_run, folder_of):
    (cause,) = errors(dry_run(folder_of(LLAMA, architectures=["NewForCausalLM"]), "mi300x"))
    assert "NewForCausalLM" in cause


def test_flags_in_a_config_file(dry_run, folder_of, tmp_path):
    (tmp_path / "serve.yaml").write_text(f"{RANKS[2:]}: 4\n")
    report = dry_run(folder_of(LLAMA), "mi300x", f"--config {tmp_path}/serve.yaml")
    assert report.ok and report.facts["model"]["ranks"] == 4


def test_for_this_machine_with_the_real_tensors(dry_run, tmp_path):
    report = dry_run(save(tmp_path, "mixtral"), None, f"{RANKS} 2 {ATTENTION}")
    assert report.findings == [] and "headers" in report.facts["model"]["tensors"]
    assert {report.facts["kernels"][op] for op in ("attention", "experts", "linear")} == {"cpu"}
    assert report.facts["memory_per_rank"]["kv_tokens"] > 0
    rewrite(save(tmp_path, "llama"), {UP: None})
    assert UP in errors(dry_run(tmp_path, None))[0]


def test_for_this_machine_a_model_that_is_too_large(dry_run, folder_of):
    huge = folder_of("llama-3.1-405b", num_hidden_layers=20, intermediate_size=2**24)
    assert "the model does not fit" in errors(dry_run(huge, None))[0]
