"""The codes that quantising at load gives, against torch's casts and the formats' definitions."""

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from atom_plugin.weights.matrices import ALL
from atom_plugin.weights.online_config import SCHEMES
from atom_plugin.weights.quantiser import quantise_part

TILES = {"ptpc_fp8": (1, None), "per_block_fp8": (128, 128), "mxfp8": (1, 32)}
TARGETS = [*TILES, "mxfp4"]


def quantised(whole, target, rows=ALL, columns=ALL, device="cpu"):
    return quantise_part(whole, rows, columns, SCHEMES[target], torch.float32, torch.device(device))


def cast_to_fp8(x, rows, columns, power_of_two=False):
    """The values of a matrix once each tile's peak has been scaled to 448, or to just under it."""
    tile = rows, columns or x.shape[1]
    scales = F.max_pool2d(x.abs()[None], tile, ceil_mode=True)[0] / 448
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    scales = torch.kron(scales, torch.ones(tile))[: len(x), : x.shape[1]]
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def weights(*shape):
    """Rows and columns of very different sizes, so that a misplaced scale shows."""
    torch.manual_seed(0)
    sizes = torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    return (torch.randn(shape) * sizes).bfloat16()


@pytest.mark.parametrize("target", TILES)
def test_fp8_is_torchs_cast(target):
    """It is read in several pieces, and ends in part of a block both ways."""
    whole = weights(700, 1056)
    wanted = cast_to_fp8(whole.float(), *TILES[target], power_of_two=target == "mxfp8")
    assert torch.equal(quantised(whole, target).dense(), wanted)


def test_mxfp4_takes_the_nearest_value_and_the_even_code_at_a_tie():
    groups = weights(300, 1056).double().unflatten(1, (-1, 32))
    # By Quark's rule, a peak of 1.75 times a power of two counts as the next one.
    scales = (groups.abs().amax(-1, keepdim=True) * 8 / 7).log2().floor().exp2() / 4
    even_first = torch.tensor([*FP4_VALUES[::2], *FP4_VALUES[1::2]], dtype=torch.float64)
    nearest = even_first[((groups / scales)[..., None] - even_first).abs().argmin(-1)]
    found = quantised(groups.flatten(1).bfloat16(), "mxfp4")
    blocks = found.codes.unflatten(1, (-1, 16))
    decoded = convert_moe_packed_tensors(blocks[None], found.scales[None], dtype=torch.float32)
    assert torch.equal(decoded[0].T, (nearest * scales).flatten(1).float())


@pytest.mark.parametrize("stored", [None, "per_block_fp8", "ptpc_fp8"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_part_is_that_of_the_whole(stored, target):
    whole = values = weights(2, 200, 416)
    if stored:
        whole = quantised(whole, stored)
        values = whole.dense()
    wanted = torch.stack([quantised(expert, target).dense() for expert in values])
    for rows, columns in [
        (slice(100, 150), ALL),
        ([131, 130, 199, 3], ALL),
        (ALL, slice(128, 416)),
        (ALL, slice(320, 384)),
    ]:
        assert torch.equal(
            quantised(whole, target, rows, columns).dense(), wanted[:, rows, columns]
        )


@pytest.mark.parametrize("target", TARGETS)
def test_the_meta_device_gets_the_same_shapes(target):
    whole, part = weights(2, 200, 416), ([5, 140], slice(128, 416))
    real, dry = (quantised(whole.to(each), target, *part, each) for each in ("cpu", "meta"))
    for found, wanted in ((dry.codes, real.codes), (dry.scales, real.scales)):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


@pytest.mark.parametrize("target", TARGETS)
def test_zeros_stay_zeros_and_a_broken_weight_stays_broken(target):
    whole = torch.zeros(384, 64, dtype=torch.bfloat16)
    whole[128, 0], whole[256, 0] = torch.nan, torch.inf
    values = quantised(whole, target).dense()
    assert (values[:128] == 0).all() and values[[128, 256], 0].isnan().all()
