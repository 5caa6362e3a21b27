"""What AITER's kernels make of shuffled weights: the inverses of its shuffles."""

import torch

from atom_plugin.kernels.aiter.calls import shuffle as shuffle_calls


def unshuffled_weight(weight):
    """A kernel reads tiles of 16 outputs by 16 bytes, whether or not that is what it was given."""
    assert weight.is_contiguous()
    raw = weight.view(torch.uint8)
    tiles = raw.view(-1, raw.shape[-1] // 16, 16, 16)
    return tiles.transpose(1, 2).reshape(raw.shape).view(weight.dtype)


def unshuffled_scales(scales):
    """As uint8 [rows, groups], with the padding. A tile is 32 rows by 8 groups."""
    assert scales.is_contiguous() and scales.ndim == 2 and scales.element_size() == 1
    rows, groups = scales.shape
    tiles = scales.view(torch.uint8).view(rows // 32, groups // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, groups)


def _shuffle_scales(scale):
    """Its module cannot be imported without ROCm. This sends each scale to where it is read."""
    rows, groups = scale.shape
    assert scale.dtype == torch.uint8 and not rows % 256 and not groups % 8
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    tile = row // 32 * (groups // 8) + group // 8
    lane = group % 4 * 16 + row % 16
    place = tile * 256 + lane * 4 + group % 8 // 4 * 2 + row % 32 // 16
    shuffled = torch.empty_like(scale)
    shuffled.view(-1)[place] = scale
    return shuffled


STAND_INS = {shuffle_calls.SCALES: _shuffle_scales}
