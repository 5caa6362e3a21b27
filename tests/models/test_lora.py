"""Adapters on our models, with no host."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CompressedTensorsConfig

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from tests import oracle
from tests.hosts.quantised_configs import GPTQ
from tests.models import adapters
from tests.models.adapters import TOKENS, Adapted, key
from tests.models.families import save
from tests.models.test_families import thread_group
from tests.quantised import respelling, with_compressed_tensors
from tests.runner import Runner

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def check_ranks(base, size, oracles, **options):
    """`oracles` has transformers' model for each adapter's folder."""
    runners = [Adapted(base, ranks=each, **options) for each in thread_group(size)]
    for folder, model in oracles.items():
        with ThreadPoolExecutor(size) as pool:
            for found in pool.map(Adapted.under, runners, [folder] * size):
                torch.testing.assert_close(found, oracle.logits(model, TOKENS), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    "family", ["llama", "granite", "gemma2", "phi3", "deepseek_v3", "qwen3_5_moe_text"]
)
@pytest.mark.parametrize("size", [1, 2])
def test_it_matches_peft(tmp_path, family, size):
    # PEFT would otherwise move these names to a DeepSeek's fused experts.
    only = {"target_modules": r".*self_attn\.(q_.|kv_a|o)_proj\w*"} if "deep" in family else {}
    peft = adapters.write(save(tmp_path, family), tmp_path / "a", **adapters.PATTERNS | only)
    check_ranks(tmp_path, size, {tmp_path / "a": peft, None: oracle.load(tmp_path)})


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: with_compressed_tensors.write(folder, "llama", "W8A16"),
        lambda folder: with_compressed_tensors.write_int4(folder, "llama", group_size=32),
    ],
    ids=["int8", "int4"],
)
def test_over_a_quantised_model(tmp_path, write):
    write(tmp_path)
    widened = oracle.load(tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True))
    peft = adapters.write(widened, tmp_path / "a")
    check_ranks(tmp_path, 1, {tmp_path / "a": peft}, backend=ReferenceBackend)


@pytest.mark.parametrize("size", [1, 2])
def test_over_a_model_in_act_order(tmp_path, size):
    """Its MLP is held in another order than the adapter's."""
    source = with_compressed_tensors.write_int4(tmp_path / "source", "llama", group_size=32)
    floats = respelling.respelt(source, tmp_path / "floats", respelling.floats_in_act_order)
    method = GPTQ | {"desc_act": True, "group_size": 32}
    base = respelling.respelt(source, tmp_path / "gptq", respelling.gptq_in_act_order, **method)
    peft = adapters.write(floats, tmp_path / "a")
    check_ranks(base, size, {tmp_path / "a": peft}, backend=ReferenceBackend)


def test_neighbours_and_slots_change_no_bit(llama, tmp_path):
    folders = [None, *(tmp_path / name for name in "abc")]
    for seed, folder in enumerate(folders[1:]):
        adapters.write(llama, folder, seed, r=[20, 3, 16][seed])
    runner = Adapted(llama, torch.bfloat16, most_kept=2)
    alone = list(map(runner.under, folders))
    assert len({each.sum().item() for each in alone}) == len(folders)
    assert torch.equal(alone[0], Runner(llama, CpuBackend(), torch.bfloat16).logits(TOKENS))
    for mix in ([1, 0, 2, 1], [3, 2, 3, 0], [0, 1, 3, 3]):
        chunks = [TOKENS[:length] for length in (3, 40, 1, 14)]
        together = runner.together([folders[each] for each in mix], chunks)
        for each, found in zip(mix, together, strict=True):
            assert torch.equal(found, alone[each][: len(found)])
    assert len(runner.cache.kept) == 2


def test_a_step_of_more_tokens_than_a_product_takes_at_once(llama, tmp_path):
    adapters.write(llama, tmp_path)
    runner, tokens = Adapted(llama), [TOKENS * 10]
    alone = [runner.together([each], tokens)[0] for each in (None, tmp_path)]
    together = runner.together([None, tmp_path] * 2, tokens * 4)
    assert all(map(torch.equal, together, alone * 2))


def test_an_adapter_that_changes_once_it_is_let_go_fails_alone(llama, tmp_path, caplog):
    first, second = tmp_path / "a", tmp_path / "b"
    for seed, folder in enumerate((first, second)):
        adapters.write(llama, folder, seed)
    runner = Adapted(llama, slots=1, most_kept=1)
    base, before, _ = map(runner.under, (None, first, second))
    adapters.write(llama, first, seed=9)
    lost, neighbour = runner.together([first, None], [TOKENS, TOKENS])
    assert lost.isnan().all() and torch.equal(neighbour, base)
    assert "its files have changed" in caplog.text
    adapters.write(llama, first, seed=0)
    assert torch.equal(runner.under(first), before)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\S* is not a projection"),
        ({"r": 21}, "has rank 21, and --max-lora-rank is 20"),
    ],
)
def test_an_unsupported_adapter_is_refused(llama, tmp_path, options, cause):
    adapters.write(llama, tmp_path, **options)
    with pytest.raises(AtomError, match=f"adapter 'tuned' at .*{cause}"):
        Adapted(llama).cache.add(key(tmp_path))


@pytest.mark.parametrize(
    "config, tensors, cause",
    [
        ({"r": 4}, {}, "gives it rank 4"),
        ({"lora_alpha": "7"}, {}, "'7', not a number"),
        ({"rank_pattern": {"(": 5}}, {}, "must map patterns to numbers"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj lacks its lora_B"),
        ({}, {f"{Q}.lora_A.weight": torch.full((5, 72), torch.nan)}, "holds NaN"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(5, 71)}, r"q_proj is \[\d+, 71\], and the model's"),
        (None, {}, "cannot read adapter_config.json"),
        ({}, None, "truncated or damaged"),
    ],
)
def test_a_damaged_adapter_is_refused(llama, tmp_path, config, tensors, cause):
    adapters.write(llama, tmp_path)
    text, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    text.write_text("{" if config is None else json.dumps(json.loads(text.read_text()) | config))
    changed = {name: x.clone() for name, x in (load_file(weights)).items()} | (tensors or {})
    save_file({name: x for name, x in changed.items() if x is not None}, weights)
    if tensors is None:
        weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(AtomError, match=cause):
        Adapted(llama).cache.add(key(tmp_path))
