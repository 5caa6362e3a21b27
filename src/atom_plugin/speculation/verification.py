"""Which drafts stand. Every position is sampled as it would be alone, so the reply is the same."""

import torch
from torch import Tensor


def tokens_kept(drafts: Tensor, sampled: Tensor) -> Tensor:
    """How many of each row's samples stand: at least one. Nothing is read back from the device.

    `drafts` is [rows, n], padded with NO_DRAFT, and `sampled` is [rows, n + 1]. A sampler's marker
    for a broken row stands only in the first place: the tokens before it may end the request.
    """
    agree = (drafts == sampled[:, :-1]) & (drafts >= 0) & (sampled[:, 1:] >= 0)
    return 1 + agree.cumprod(dim=1).sum(dim=1)


def padded_indices(starts: Tensor, width: int) -> Tensor:
    """[rows, width] indices into rows that lie end to end. A short row repeats its last."""
    columns = torch.arange(width, device=starts.device)
    return torch.minimum(starts[:-1, None] + columns, starts[1:, None] - 1).long()
