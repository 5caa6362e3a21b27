"""The fp32 check of the formats ignores the last bit of an input, and not a wrong scale."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.quantised import Element, InputQuant
from tests.models.test_checkpoint import rewrite
from tests.quantised import ties
from tests.quantised.models import BLOCK
from tests.runner import Runner


class OtherLastBits(ReferenceBackend):
    """As a CPU that sums in another order: a norm's outputs move by a bit or so."""

    def norm(self, weight, *arguments, **options):
        signs = torch.randint(-1, 2, weight.shape, generator=torch.Generator().manual_seed(0))
        return super().norm(weight * (1 + signs * 2.0**-23), *arguments, **options)


@pytest.fixture
def int8(checkpoint):
    return checkpoint("deepseek_v3", "W8A8", "re:.*shared_experts.*")


def agrees(folder, backend=ReferenceBackend):
    return ties.agrees(folder, Runner(folder, backend(), torch.float32).logits)


def test_other_last_bits_pass_only_because_ties_are_settled(int8, monkeypatch):
    assert agrees(int8, OtherLastBits)
    monkeypatch.setattr(ties, "settle", lambda x, ours, theirs: ours)
    assert not agrees(int8, OtherLastBits)


def test_one_expert_whose_scales_are_a_thousandth_off_fails(int8, tmp_path):
    """In the last layer, where it touches only the tokens that choose it."""
    folder = shutil.copytree(int8, tmp_path / "copy")
    name = "model.layers.2.mlp.experts.3.down_proj.weight_scale"
    rewrite(folder, {name: load_file(folder / "model.safetensors")[name] * 1.001})
    assert not agrees(folder)


def test_an_input_scale_of_the_peak_over_127_fails(int8, monkeypatch):
    """The format's is over 127.5."""
    monkeypatch.setattr(InputQuant, "scales_for", lambda _, peaks: peaks / 127)
    assert not agrees(int8)


def test_only_a_tie_goes_the_oracles_way():
    x, theirs = torch.full((2, 1, BLOCK), 100.0)
    x[0, :3], theirs[0, :3] = torch.tensor([2.5, 2.49, 2.5]), torch.tensor([3.0, 3.0, 4.0])
    assert ties.settle(x, Element.INT8.nearest(x), theirs)[0, :3].tolist() == [3, 2, 2]
