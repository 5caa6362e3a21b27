"""The layouts that the stand-ins read, against the installed AITER's own shuffles."""

import ast
import sys
from pathlib import Path

import pytest
import torch

from atom_plugin.kernels.aiter.shuffle import E8M0_ONE, shuffled_scales, shuffled_weight
from tests.gpu.stand_ins.shuffle import unshuffled_scales, unshuffled_weight

pytestmark = pytest.mark.usefixtures("called")


def random_bytes(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_a_weight_comes_back(dtype):
    raw = random_bytes(3, 48, 192)
    shuffled = shuffled_weight(raw.view(dtype))
    assert shuffled.is_shuffled and not torch.equal(shuffled.view(torch.uint8), raw)
    assert torch.equal(unshuffled_weight(shuffled).view(torch.uint8), raw)


def test_scales_are_padded_with_ones_and_laid_out_as_aiter_does():
    scales = random_bytes(300, 12)
    shuffled = shuffled_scales(scales)
    padded = torch.full((512, 16), E8M0_ONE, dtype=torch.uint8)
    padded[:300, :12] = scales
    assert torch.equal(unshuffled_scales(shuffled), padded)
    source = Path(sys.modules["aiter"].__path__[0], "utility/fp4_utils.py").read_text()
    [theirs] = [f for f in ast.parse(source).body if getattr(f, "name", "") == "e8m0_shuffle"]
    scope = {"torch": torch}
    exec(ast.unparse(theirs), scope)
    assert torch.equal(shuffled.view(torch.uint8), scope["e8m0_shuffle"](padded))
