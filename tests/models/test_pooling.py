"""Checkpoints with no head, or with one that classifies."""

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.model import Part, Task, Uses
from tests import oracle
from tests.models.families import save
from tests.models.pooled import save_pooled, scores, states
from tests.runner import Runner

TOKENS = list(range(5, 45))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
@pytest.mark.parametrize("labels", [None, 3])
def test_it_matches_transformers(tmp_path, family, labels):
    model = save_pooled(tmp_path, family, labels)
    runner = Runner(tmp_path, CpuBackend(), torch.float32)
    (hidden,) = runner.hidden([TOKENS])
    torch.testing.assert_close(hidden, states(model, TOKENS), atol=1e-4, rtol=0)
    if labels:
        found = runner.model.classifier(hidden[-1:])[0]
        torch.testing.assert_close(found, scores(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_that_generates_embeds_without_its_head(tmp_path, tied):
    save(tmp_path, "qwen3_moe", tie_word_embeddings=tied)
    runner = Runner(tmp_path, CpuBackend(), torch.float32, part=Part(uses=Uses(task=Task.EMBED)))
    wanted = states(oracle.load(tmp_path), TOKENS)
    torch.testing.assert_close(runner.hidden([TOKENS])[0], wanted, atol=1e-4, rtol=0)
    assert not hasattr(runner.model.vocabulary, "lm_head")
