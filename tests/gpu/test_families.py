"""The families whose blocks need more of the GPU back ends than Llama's, against transformers."""

import pytest
import torch

from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify.checked import CheckedBackend
from tests import oracle
from tests.models.families import TOKENS, save
from tests.runner import Runner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("called")]


@pytest.mark.parametrize(
    "order", [[TritonBackend], [AiterBackend, TritonBackend]], ids=["triton", "aiter"]
)
@pytest.mark.parametrize(
    "family", ["gemma2", "gemma3_text", "granite", "ministral3", "phi3", "minimax_m2", "qwen3_next"]
)
def test_fp32_logits(tmp_path, family, order):
    backend = CheckedBackend([each(INTERPRETER) for each in order], INTERPRETER, forced=True)
    tokens = TOKENS[:71]  # past the windows, and Ministral's first step in scale
    found = Runner(save(tmp_path, family), backend, torch.float32, context=80).logits(tokens, 70)
    wanted = oracle.logits(oracle.load(tmp_path), tokens)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    chosen = {choice.backend.name for choice in backend.choices.values()}
    # In fp32 AITER takes only attention, and Gemma-2's is soft-capped.
    has_aiter = AiterBackend in order and family != "gemma2"
    assert chosen == ({"aiter", "triton"} if has_aiter else {"triton"})
