"""A model can be any run of a checkpoint's blocks, and several can live in one process."""

import pytest
import torch

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.model import Part
from tests import oracle
from tests.models.families import TOKENS, save, save_multimodal
from tests.runner import Runner

SOME_OF_EACH_KIND = ["qwen2", "gemma2", "granitemoe", "deepseek_v32"]
CHUNKS = [TOKENS[:131], TOKENS[131:140], TOKENS[140:141]]  # run op by op, and recorded


@pytest.mark.parametrize("family", [*SOME_OF_EACH_KIND, "glm_moe_dsa"])
def test_stages_give_the_bits_of_the_whole(tmp_path, family):
    """GLM-5's third layer reuses the second's selection."""
    save(tmp_path, family, num_hidden_layers=4)
    backend = CpuBackend()
    whole = Runner(tmp_path, backend, torch.bfloat16)
    stages = [
        Runner(tmp_path, backend, torch.bfloat16, part=Part(layers=layers))
        for layers in (range(1), range(1, 2), range(2, 4))
    ]
    assert [name for stage in stages for name in stage.model.state] == list(whole.model.state)
    assert ("topk_indices" in stages[-1].model.received) == (family == "glm_moe_dsa")
    for chunk in CHUNKS:
        handed_on = None
        for stage in stages:
            (hidden,) = stage.hidden([chunk], handed_on)
            handed_on = stage.model.handed_on(len(chunk))
        assert torch.equal(stages[-1].model.logits(hidden), whole.step([chunk])[0])


@pytest.mark.parametrize("family", SOME_OF_EACH_KIND)
def test_taps_hold_the_input_of_their_layers_and_change_nothing(tmp_path, family):
    save(tmp_path, family, num_hidden_layers=4)
    tapped = Runner(tmp_path, CpuBackend(), torch.float32, part=Part(taps=(0, 2, 3)))
    tokens = TOKENS[:20]
    plain = Runner(tmp_path, CpuBackend(), torch.float32)
    assert torch.equal(tapped.logits(tokens), plain.logits(tokens))
    wanted = oracle.load(tmp_path)(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    for found, layer in zip(tapped.model.tapped(len(tokens)), (0, 2, 3), strict=True):
        torch.testing.assert_close(found, wanted[layer][0], atol=1e-4, rtol=0)


def test_two_models_share_a_back_end_and_nothing_else(tmp_path):
    backend, folders = CpuBackend(), [save(tmp_path / x, x) for x in ("llama", "mistral")]
    alone = [Runner(folder, CpuBackend(), torch.bfloat16).logits(TOKENS) for folder in folders]
    target = Runner(folders[0], backend, torch.bfloat16)
    draft = Runner(folders[1], backend, torch.bfloat16, part=Part(prefix="draft."))
    assert not target.model.state.keys() & draft.model.state.keys()
    for start in range(0, 60, 20):
        hidden = [each.hidden([TOKENS[start : start + 20]])[0] for each in (target, draft)]
        for runner, states, wanted in zip((target, draft), hidden, alone, strict=True):
            assert torch.equal(runner.model.logits(states), wanted[start : start + 20])


def test_logits_go_to_the_callers_buffer(tmp_path):
    runner = Runner(save(tmp_path, "llama"), CpuBackend(), torch.bfloat16)
    (hidden,) = runner.hidden([TOKENS[:3]])
    wanted = runner.model.logits(hidden)
    out = torch.zeros_like(wanted)
    assert runner.model.logits(hidden, out) is out and torch.equal(out, wanted)
    for unfit in (out[:2], out[:, 1:], out.bfloat16()):
        with pytest.raises(ValueError, match="do not fit"):
            runner.model.logits(hidden, unfit)


@pytest.mark.parametrize(
    "part, cause",
    [
        (Part(layers=range(2, 5)), "not a run of the model's 4"),
        (Part(layers=range(2), taps=(3,)), "tapped layers"),
    ],
)
def test_a_part_that_cannot_be(tmp_path, part, cause):
    with pytest.raises(AtomError, match=cause):
        Runner(save(tmp_path, "glm_moe_dsa"), CpuBackend(), torch.float32, part=part)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("wrapper, family", [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, wrapper, family, as_published):
    whole, tokens = save_multimodal(tmp_path, wrapper, family, as_published), TOKENS[:90]
    found = Runner(tmp_path, CpuBackend(), torch.float32).logits(tokens)
    torch.testing.assert_close(found, oracle.logits(whole, tokens), atol=1e-4, rtol=0)
