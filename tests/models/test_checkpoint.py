"""A checkpoint that is not whole, or not what we implement, is refused by name."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from tests import oracle
from tests.hosts.forks import logged
from tests.runner import Runner

BASE = {"rope_theta": 1e4}
EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def refused(folder, cause):
    with pytest.raises(AtomError, match=cause):
        fields = json.loads((folder / "config.json").read_text())
        Runner(folder, CpuBackend(), torch.float32, fields=fields)


def rewrite(folder, changes):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    kept = {name: x for name, x in (tensors | changes).items() if x is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: torch.zeros(72, 101)}, rf"{UP} has shape \[72, 101\].*\[101, 72\]"),
        ({UP: torch.zeros(101, 72, dtype=torch.int8)}, f"{UP} is I8"),
        ({"model.layers.2.extra": torch.zeros(1)}, "does not explain: model.layers.2.extra"),
    ],
)
def test_a_wrong_tensor(small_llama, changes, cause):
    folder = small_llama()
    rewrite(folder, changes)
    refused(folder, cause)


@pytest.mark.parametrize("stored", ["both alike", "both differing", "the head alone"])
def test_a_tied_head_that_is_stored_is_used_as_transformers_does(small_llama, stored):
    folder = small_llama(tie_word_embeddings=True)
    table = load_file(folder / "model.safetensors")[EMBEDDING].clone()
    head = table.flip(0) if stored == "both differing" else table.clone()
    rewrite(folder, {"lm_head.weight": head, EMBEDDING: table if "both" in stored else None})
    with logged() as lines:
        found = Runner(folder, CpuBackend(), torch.float32).logits([1, 2, 3])
    wanted = oracle.logits(oracle.load(folder), [1, 2, 3])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert len(lines) == (stored == "both differing")


@pytest.mark.parametrize("size", [0, 100, 50_000])
def test_a_truncated_file(small_llama, size):
    folder = small_llama()
    with open(folder / "model.safetensors", "r+b") as file:
        file.truncate(size)
    refused(folder, "model.safetensors is truncated")


def test_a_missing_shard_or_index(small_llama):
    folder = small_llama(shard_size="50kB")
    shard = min(folder.glob("*.safetensors"))
    shard.unlink()
    refused(folder, f"lacks {shard.name}")
    (folder / "model.safetensors.index.json").write_text("{")
    refused(folder, "not an index of shards")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    refused(folder, "names no files")
    (folder / "model.safetensors.index.json").unlink()
    refused(folder, "lacks the tensor")
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    refused(folder, "has no safetensors files")


def pickled(folder):
    """Saves it again as transformers did before safetensors."""
    for path in folder.glob("model*.safetensors"):
        torch.save(load_file(path), folder / f"pytorch_{path.stem}.bin")
        path.unlink()
    for index in folder.glob("model*.index.json"):
        listed = re.sub(r'"(model-[^"]*)\.safetensors"', r'"pytorch_\1.bin"', index.read_text())
        (folder / "pytorch_model.bin.index.json").write_text(listed)
        index.unlink()


@pytest.mark.parametrize("shard_size", ["50kB", "1GB"])
def test_pickled_weights_give_the_same_bits(small_llama, shard_size):
    folder = small_llama(shard_size=shard_size)
    wanted = Runner(folder, CpuBackend(), torch.float32).logits([1, 2, 3])
    pickled(folder)
    assert torch.equal(Runner(folder, CpuBackend(), torch.float32).logits([1, 2, 3]), wanted)


def test_a_pickle_that_is_not_plain_tensors(small_llama):
    pickled(folder := small_llama())
    file = folder / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:1000])
    refused(folder, "pytorch_model.bin is damaged")
    torch.save({"step": folder}, file)
    refused(folder, "holds code, which we never run")
    torch.save({"state_dict": {UP: torch.zeros(1)}}, file)
    refused(folder, "holds more than named tensors")


def test_shards_need_no_index(small_llama):
    folder = small_llama(shard_size="50kB")
    wanted = Runner(folder, CpuBackend(), torch.float32).logits([1, 2, 3])
    (folder / "model.safetensors.index.json").unlink()
    shard = min(folder.glob("*.safetensors"))
    shutil.copy(shard, folder / "consolidated.safetensors")
    assert torch.equal(Runner(folder, CpuBackend(), torch.float32).logits([1, 2, 3]), wanted)
    shutil.copy(shard, folder / "model-old.safetensors")
    refused(folder, "is in both .*model-old")


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"quantization_config": {"quant_method": "awq"}}, "format awq"),
        ({"rope_parameters": {"rope_type": "spiral", **BASE}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "linear", **BASE}}, "needs 'factor'"),
        (
            {"rope_parameters": {"rope_type": "default", "mrope_section": [2], **BASE}},
            "mrope_section",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"rope_parameters": {"rope_type": "dynamic", **BASE}, "max_position_embeddings": 64},
            "--max-model-len 64",
        ),
    ],
)
def test_a_config_that_we_do_not_implement(small_llama, fields, cause):
    config = small_llama() / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    refused(config.parent, cause)
