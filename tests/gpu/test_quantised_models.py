"""Whole quantised models on AITER's path, against the format's own library."""

import dataclasses

import pytest
import torch

from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.triton.quantiser import Quantiser
from atom_plugin.kernels.verify.checked import CheckedBackend
from tests.quantised import with_compressed_tensors
from tests.quantised.models import PROMPTS, divergences, recorded
from tests.runner import Runner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("newer_aiter")]


@pytest.mark.parametrize(
    "family, preset, arch, fused_norms",
    [("llama", "FP8_DYNAMIC", "gfx942", 4), ("deepseek_v3", "FP8_BLOCK", "gfx950", 7)],
)
def test_logits(tmp_path, monkeypatch, family, preset, arch, fused_norms):
    folder = with_compressed_tensors.write(tmp_path, family, preset, ())
    gpu = dataclasses.replace(INTERPRETER, arch=arch)
    backend = CheckedBackend([AiterBackend(gpu), TritonBackend(gpu)], gpu, forced=True)
    runner = Runner(folder, backend, torch.bfloat16, context=160, sequences=1)
    launch, fused = Quantiser._launch, []

    def noting(self, x, norm):
        fused.append(norm.weight is not None)
        return launch(self, x, norm)

    monkeypatch.setattr(Quantiser, "_launch", noting)
    found = runner.logits(PROMPTS[0]).log_softmax(-1)
    wanted, own = (each[: len(found)] for each in recorded(folder))
    assert divergences(wanted, found).mean() <= 1.5 * own.mean()
    assert sum(fused) == fused_norms
