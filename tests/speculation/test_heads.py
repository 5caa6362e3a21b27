"""A wrong head only lowers acceptance, so each one's logits are held to an oracle."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from atom_plugin.errors import AtomError
from atom_plugin.log import logger
from atom_plugin.speculation.config import Method
from tests.models.families import HYBRIDS, edit_config
from tests.speculation import heads
from tests.speculation.engine import Engine

_rng = random.Random(0)
PROMPTS = [[_rng.randrange(3, 200) for _ in range(length)] for length in (37, 5, 18)]


def check_chains(engine, oracle):
    """Three drafts deep: after a prompt in chunks, and after drafts that were partly rejected."""
    head, seen = engine.drafter._head, []
    stock_logits = head.logits
    head.logits = lambda hidden: seen.append(stock_logits(hidden)) or seen[-1]
    engine.prefill(PROMPTS, chunk=16)
    for _ in range(3):
        seen.clear()
        drafts = engine.speculator.draft_all(engine.chains(), 3)
        for row, tokens in enumerate(engine.tokens):
            expected = oracle.chain(tokens, 3)
            own = torch.stack(seen)[:, row].cpu()
            known = expected[:, expected[0].isfinite()]
            # EAGLE has no final norm, so its logits are far larger than the others'.
            torch.testing.assert_close(own, known, atol=5e-5 * float(known.abs().max()), rtol=0)
            assert drafts[row].tolist() == expected.argmax(-1).tolist()
        right = [greedy(oracle.target, tokens, 2) for tokens in engine.tokens]
        engine.decode([[*each[:row], 0, 1] for row, each in enumerate(right)])
    assert engine.accepted >= 9


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-count:]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa"])
def test_mtp(tmp_path, cpu, family):
    oracle = heads.Mtp(heads.save_target(tmp_path, family)).randomise()
    oracle.save(tmp_path)
    check_chains(Engine(tmp_path, cpu, Method.MTP, tmp_path), oracle)


@pytest.mark.parametrize("family", HYBRIDS)
def test_qwens_mtp(tmp_path, cpu, family):
    oracle = heads.QwenMtp(heads.save_target(tmp_path, family)).randomise()
    oracle.save(tmp_path)
    check_chains(Engine(tmp_path, cpu, Method.MTP, tmp_path), oracle)


def test_eagle(tmp_path, cpu):
    oracle = heads.Eagle(heads.save_target(tmp_path, "llama")).randomise()
    check_chains(Engine(tmp_path, cpu, Method.EAGLE, oracle.save(tmp_path / "head")), oracle)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "granite"])
def test_eagle3(tmp_path, cpu, family):
    oracle = heads.Eagle3(heads.save_target(tmp_path, family)).randomise()
    check_chains(Engine(tmp_path, cpu, Method.EAGLE3, oracle.save(tmp_path / "head")), oracle)


def test_eagle3_that_names_the_layers_whose_output_it_reads(tmp_path, cpu):
    oracle = heads.Eagle3(heads.save_target(tmp_path, "llama"), taps=(1, 4, 5)).randomise()
    head = oracle.save(
        tmp_path / "head", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 3, 4]}
    )
    check_chains(Engine(tmp_path, cpu, Method.EAGLE3, head), oracle)


def test_eagle3_as_speculators_saves_it(tmp_path, cpu):
    target = heads.save_target(tmp_path, "qwen3")
    oracle = heads.Eagle3(target, taps=(1, 2, 5), norm_before_residual=True).randomise()
    head = oracle.save_as_speculators(tmp_path / "head")
    check_chains(Engine(tmp_path, cpu, Method.EAGLE3, head), oracle)


@pytest.mark.parametrize(
    "family, cause", [("llama", "no MTP layer for LlamaForCausalLM"), ("glm4_moe", "no MTP layer")]
)
def test_a_checkpoint_without_mtp_is_refused(tmp_path, cpu, family, cause):
    heads.save_target(tmp_path, family)
    with pytest.raises(AtomError, match=cause):
        Engine(tmp_path, cpu, Method.MTP, tmp_path)


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"target_hidden_size": 96}, "hidden_size of 96, and its target has 72"),
        ({"vocab_size": 300}, "vocab_size of 300, and its target has 211"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"\[2, 16, 29\].*has 6 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight has shape \[72, 216\]"),
        ({"model_type": "deepseek_v3"}, "block is deepseek_v3"),
        ({"fc_norm": True}, "fc_norm"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, cpu, fields, cause):
    head = heads.Eagle3(heads.save_target(tmp_path, "llama")).save(tmp_path / "head")
    with pytest.raises(AtomError, match=f"the draft in .*head: .*{cause}"):
        Engine(tmp_path, cpu, Method.EAGLE3, edit_config(head, **fields))


def test_a_head_under_the_wrong_method_or_with_a_bad_vocabulary_is_refused(tmp_path, cpu):
    head = heads.Eagle3(heads.save_target(tmp_path, "llama")).save(tmp_path / "head")
    with pytest.raises(AtomError, match="a head, not a whole model"):
        Engine(tmp_path, cpu, Method.DRAFT_MODEL, head)
    with pytest.raises(AtomError, match="this is an EAGLE-3 head"):
        Engine(tmp_path, cpu, Method.EAGLE, head)
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 100}, head / "model.safetensors")
    with pytest.raises(AtomError, match="d2t points outside"):
        Engine(tmp_path, cpu, Method.EAGLE3, head)


def test_patterns_for_quantising_at_load_reach_the_mtp_layer(tmp_path, cpu, caplog):
    heads.Mtp(heads.save_target(tmp_path, "deepseek_v3", num_hidden_layers=2)).save(tmp_path)
    layers = {"model.layers.2.self_attn.o_proj": "ptpc_fp8", "model.layers.3": "ptpc_fp8"}
    edit_config(tmp_path, online_quant_config={"layer_quant_config": layers})
    logger.addHandler(caplog.handler)
    try:
        engine = Engine(tmp_path, cpu, Method.MTP, tmp_path)
    finally:
        logger.removeHandler(caplog.handler)
    assert engine.model.build.matrices.weight_format == "float32"
    assert engine.drafter._head.build.matrices.weight_format == "fp8"
    (warning,) = {each.message for each in caplog.records if each.levelname == "WARNING"}
    assert "'model.layers.3' in online_quant_config's layer_quant_config has no effect" in warning
