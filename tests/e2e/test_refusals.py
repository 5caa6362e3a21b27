"""Start-up stops, with the cause, on a real command line."""

import shutil
from pathlib import Path

import psutil
import pytest

from atom_plugin.weights.hub import folder_with
from tests.e2e.server import SMOLLM, Server, refusal
from tests.models.families import save
from tests.models.test_checkpoint import UP, rewrite


@pytest.mark.slow
def test_an_unknown_plugin():
    assert "unknown plugin 'nope'" in refusal(activation=None, args=("--plugin", "nope"))


def test_a_misspelt_setting():
    assert "ATOM_BACKEND='cpuu' is not one of" in refusal(env={"ATOM_BACKEND": "cpuu"})


def test_a_refused_flag():
    assert "weight offloading (drop --cpu-offload-gb)" in refusal(args=("--cpu-offload-gb", "1"))


@pytest.fixture
def checkpoint(tmp_path):
    files = ["config.json", "tokenizer*.json", "model.safetensors"]
    return Path(shutil.copytree(folder_with(SMOLLM, files), tmp_path / "copy"))


@pytest.mark.slow
def test_a_truncated_checkpoint(checkpoint):
    with open(checkpoint / "model.safetensors", "r+b") as file:
        file.truncate(10**8)
    assert "model.safetensors is truncated or damaged" in refusal(model=str(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_incomplete_checkpoint(tmp_path, ranks):
    rewrite(save(tmp_path, "llama"), {UP: None})
    assert f"lacks the tensor {UP}" in refusal(model=str(tmp_path), ranks=ranks)


@pytest.mark.slow
def test_a_missing_tokenizer(checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt"):
        (checkpoint / name).unlink(missing_ok=True)
    assert "has no tokenizer" in refusal(model=str(checkpoint))


@pytest.mark.slow
def test_a_context_that_cannot_fit_is_lowered_with_a_warning(checkpoint):
    """Half of the free memory cannot hold this many tokens, at 23 kB each."""
    longest = psutil.virtual_memory().total // 23_040
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace(": 8192,", f": {longest},"))
    with Server(model=str(checkpoint)) as server:
        assert f"one request of {longest} tokens does not fit" in server.log
        (model,) = server.client.models.list()
        assert 8192 < model.max_model_len <= longest // 2
        assert server.active["model"] == "Llama" and server.generate([5, 6], 2).tokens
