"""Weights in the order in which AITER's matrix instructions read them.

AITER does the reordering, so that a release's layout is always that of its own kernels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.kernels.aiter.calls import shuffle as shuffle_calls

E8M0_ONE = 127


def shuffled_weight(weight: Tensor) -> Tensor:
    """[..., outputs, inputs] in tiles of 16 outputs by 16 bytes. Inputs come in multiples of 32.

    AITER picks kernels by the result's `is_shuffled`, which a view or a copy of it loses.
    """
    shuffle = shuffle_calls.WEIGHT.find()
    return weight if weight.is_meta else shuffle(x=weight.contiguous(), layout=(16, 16))


def shuffled_scales(scales: Tensor) -> Tensor:
    """MXFP4's uint8 [rows, groups] as e8m0, padded to multiples of 256 rows and 8 groups."""
    shuffle = shuffle_calls.SCALES.find()
    # AITER would leave the padding unset, and one of its values is NaN.
    rows, groups = scales.shape
    padded = F.pad(scales, (0, -groups % 8, 0, -rows % 256), value=E8M0_ONE)
    return (padded if padded.is_meta else shuffle(scale=padded)).view(torch.float8_e8m0fnu)
