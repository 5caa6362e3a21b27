"""Whole models, against transformers and PEFT on the CPU."""

import pytest
import torch

from tests import oracle
from tests.models import adapters
from tests.models.families import FAMILIES, TOKENS, save
from tests.runner import Runner


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_logits(tmp_path, checked, family):
    """Two prompts, then a decode beside a chunk, and then decodes alone."""
    runner = Runner(save(tmp_path, family), checked, torch.float32)
    steps = [
        [TOKENS[:140], TOKENS[:3]],
        [TOKENS[140:141], TOKENS[3:70]],
        *([[TOKENS[141 + i]], [TOKENS[70 + i]]] for i in range(3)),
    ]
    wanted = oracle.logits(oracle.load(tmp_path), TOKENS)
    for found in map(torch.cat, zip(*map(runner.step, steps), strict=True)):
        torch.testing.assert_close(found.cpu(), wanted[: len(found)], atol=1e-4, rtol=0)


def test_an_adapter_beside_the_base_model(tmp_path, checked):
    peft = adapters.write(save(tmp_path, "llama"), tmp_path / "a", **adapters.PATTERNS)
    runner = adapters.Adapted(tmp_path, backend=lambda: checked)
    both = runner.together([tmp_path / "a", None], [TOKENS, TOKENS])
    for found, model in zip(both, (peft, oracle.load(tmp_path)), strict=True):
        torch.testing.assert_close(found.cpu(), oracle.logits(model, TOKENS), atol=2e-4, rtol=0)
