"""atom-plugin doctor, on this machine and on models good and bad."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from atom_plugin import machine
from atom_plugin.cli import main
from atom_plugin.hosts import hand_over
from atom_plugin.kernels import selection
from tests.e2e.server import SMOLLM
from tests.hosts.forks import config_only
from tests.hosts.quantised_configs import FOREIGN
from tests.models.families import FAMILIES, edit_config, save
from tests.models.test_checkpoint import UP, rewrite


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        capsys.readouterr()
        selection.backend.cache_clear()
        status = main(["doctor", "--json", *map(str, arguments)])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["ok"]) and all(each["fix"] for each in report["findings"])
        return report

    yield run
    selection.backend.cache_clear()


def only_error(report):
    (cause,) = (each["cause"] for each in report["findings"] if each["level"] == "error")
    assert not report["ok"]
    return cause


def test_a_model_on_the_hub_with_no_download_of_weights(tmp_path):
    command = [Path(sys.executable).with_name("atom-plugin"), "doctor", SMOLLM]
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    text = " ".join(result.stdout.split())
    assert "reference" not in text + result.stderr  # It only stands in for the CPU's kernels.
    for fact in ("(supported)", "name cpu", "why there is no GPU", "support supported", "BF16"):
        assert fact in text
    assert "weights GiB 0.25" in text and "kv bytes per token 23040" in text
    assert f"vllm serve {SMOLLM} --plugin atom" in text and text.endswith("Ready to serve.")
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors*"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_supported(doctor, tmp_path, family):
    report = doctor(save(tmp_path, family))
    assert report["model"]["support"] == "supported" and report["findings"] == []


def test_fallback_and_an_architecture_that_nobody_has(doctor, tmp_path):
    save(tmp_path, "llama")
    report = doctor(config_only(tmp_path, "GPT2LMHeadModel", "gpt2"))
    assert report["ok"] and report["model"]["support"] == "fallback"
    assert "neither we nor the host" in only_error(doctor(config_only(tmp_path, "NewForCausalLM")))


@pytest.mark.parametrize(
    "architecture, model_type, fields, cause",
    [
        ("LlamaForCausalLM", "llama", {"quantization_config": {"quant_method": "awq"}}, "quantis"),
        ("LlamaForCausalLM", "llama", {}, "has no safetensors files"),
        ("VaultGemmaForCausalLM", "vaultgemma", {}, "soft-capping"),
        ("BertModel", "bert", {}, "pooling"),
        ("MambaForCausalLM", "mamba", {}, "recurrent state"),
    ],
)
def test_a_refused_model(doctor, tmp_path, architecture, model_type, fields, cause):
    assert cause in only_error(doctor(config_only(tmp_path, architecture, model_type, **fields)))


def test_a_damaged_checkpoint(doctor, tmp_path):
    assert "cannot read the config" in only_error(doctor(tmp_path))
    rewrite(save(tmp_path, "llama"), {UP: None})
    assert UP in only_error(doctor(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 1000)
    assert "truncated" in only_error(doctor(tmp_path))


@pytest.mark.parametrize(
    "changes, cause, fix",
    [
        ({"rope_parameters": None, "rope_theta": 0}, "rope_theta=0", "correct the config"),
        ({"rope_parameters": None, "rope_theta": "10000"}, "rope_theta='10000'", "correct the"),
        ({"rms_norm_eps": -1e-5}, "rms_norm_eps", "correct the config"),
        ({"architectures": None}, "lists no architectures", '["LlamaForCausalLM"]'),
        ({"quantization_config": FOREIGN}, "format awq", "--quantization atom_int8"),
    ],
)
def test_a_faulty_config_gets_its_own_fix(doctor, tmp_path, changes, cause, fix):
    (finding,) = doctor(edit_config(save(tmp_path, "llama"), **changes))["findings"]
    assert cause in finding["cause"] and fix in finding["fix"]


def test_a_damaged_tokenizer_or_index(doctor, tmp_path):
    save(tmp_path, "llama", shard_size="50kB")
    os.truncate(tmp_path / "tokenizer.json", 1000)
    assert "tokenizer.json is truncated" in only_error(doctor(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert "has no tokenizer" in only_error(doctor(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    assert "names no files" in only_error(doctor(tmp_path))


def test_offline_it_checks_the_cached_tensors(doctor, tmp_path, monkeypatch):
    cached = tmp_path / "models--some--llama"
    snapshot = save(cached / "snapshots" / ("a" * 40), "llama")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert doctor("some/llama")["findings"] == []
    rewrite(snapshot, {UP: None})
    assert UP in only_error(doctor("some/llama"))


def test_on_a_gpu_a_model_that_is_not_ours_is_the_hosts(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(hand_over, "on_gpu", lambda: True)
    save(tmp_path, "llama")
    report = doctor(config_only(tmp_path, "VaultGemmaForCausalLM", "vaultgemma"))
    assert report["ok"] and "as without the plugin" in report["findings"][0]["cause"]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"atom-plugin {importlib.metadata.version('atom-plugin')}\n"


def test_too_little_memory(doctor, tmp_path, monkeypatch):
    save(tmp_path, "llama", max_position_embeddings=10**6)
    monkeypatch.setattr(machine, "free_memory", lambda: 10**8)
    report = doctor(tmp_path)
    assert report["ok"] and "will lower the limit" in report["findings"][0]["cause"]
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    assert "are free" in only_error(doctor(tmp_path))


@pytest.mark.parametrize(
    "name, value",
    [
        ("ATOM_BACKEND", "cpuu"),
        ("ATOM_BACKEND", "aiter"),
        ("VLLM_PLUGINS", "other"),
        ("VLLM_TARGET_DEVICE", "cpu"),
    ],
)
def test_a_variable_that_would_stop_start_up(doctor, monkeypatch, name, value):
    monkeypatch.setattr(selection.gpu, "interpreting", lambda: False)
    monkeypatch.setenv(name, value)
    assert name in only_error(doctor())


def test_an_untested_host_and_none(doctor, monkeypatch):
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: installed(name) + ".1")
    report = doctor()
    assert report["ok"] and "untested" in report["hosts"]["vllm"]
    monkeypatch.setattr(
        importlib.metadata,
        "version",
        lambda name: installed(name if "atom" in name else f"no-{name}"),
    )
    assert "neither vLLM nor SGLang" in only_error(doctor())


def test_a_model_on_the_hub_that_has_only_pickles(doctor, monkeypatch):
    def no_safetensors(*_, **__):
        raise huggingface_hub.errors.NotASafetensorsRepoError

    files = ["config.json", "pytorch_model.bin"]
    monkeypatch.setattr(huggingface_hub.HfApi, "get_safetensors_metadata", no_safetensors)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: files)
    report = doctor(SMOLLM)
    assert report["ok"] and report["model"]["kv_bytes_per_token"] == 23040
    assert "weights were not checked" in report["findings"][0]["cause"]
    files.remove("pytorch_model.bin")
    assert "has no safetensors files" in only_error(doctor(SMOLLM))


def test_on_a_cpu_it_names_the_kernels_with_no_dry_run(doctor, tmp_path):
    kernels = doctor(save(tmp_path, "mixtral"))["kernels"]
    assert {"attention", "experts", "linear", "norm", "router"} <= set(kernels)
    assert set(kernels.values()) == {"cpu"}


def test_the_model_may_still_follow_two_dashes(doctor, tmp_path):
    assert doctor("--", save(tmp_path, "llama"))["model"]["support"] == "supported"


@pytest.mark.parametrize(
    "words, cause",
    [("--gpu mi300x", "needs a model"), ("-- --port 1", "needs a model"), ("m --gpu h1", "mi355x")],
)
def test_a_dry_run_that_is_asked_for_wrongly(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *words.split()])
    assert cause in capsys.readouterr().err


def test_a_dry_run_for_a_card_that_a_variable_rules_out(doctor, monkeypatch):
    monkeypatch.setenv("ATOM_BACKEND", "cpu")
    assert "ATOM_BACKEND=cpu" in only_error(doctor("any/model", "--gpu", "mi300x"))
