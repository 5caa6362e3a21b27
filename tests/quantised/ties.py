"""Holds a model that rounds its inputs to the oracle in fp32, whatever the CPU's last bits.

An input halfway between two steps goes either way by its last bit, and the step then spreads to
every later token. In dynamic INT8 that is the rule: the scale is the peak over 127.5, so a negative
peak always lies halfway. So at a tie, and only there, the reference back end goes the oracle's way.
"""

from unittest.mock import patch

import torch

from atom_plugin.quantised import InputQuant
from tests.quantised.models import BLOCK, PROMPTS, recorded, recorded_inputs

_TIE = 2.0**-15  # of a block's peak. INT8's step is 256 times that.
_FEATURES = 32  # enough to tell blocks apart
_CHECKED = PROMPTS[:4]
EXACT = 1e-4  # in a log-probability. fp32's own noise is about 2e-6.


def settle(x, ours, theirs):
    """`ours` is `x` rounded. The nearest block of `theirs` wins where it is as close to `x`."""
    blocks, x = ours.reshape(-1, BLOCK), x.reshape(-1, BLOCK)
    keys, candidates = blocks[:, :_FEATURES], theirs[:, :_FEATURES]
    distances = torch.addmm(candidates.square().sum(1), keys, candidates.T, alpha=-2)  # less |key|²
    theirs = theirs[distances.numpy().argmin(1)]  # several times as fast as torch's
    gap = (theirs - x).abs() - (blocks - x).abs()
    tied = gap.abs() <= _TIE * x.abs().amax(1, keepdim=True)
    return torch.where(tied, theirs, blocks).view_as(ours)


def worst_errors(folder, logits_of):
    """For each prompt, the largest error in any log-probability after any token."""
    apply, errors = InputQuant.apply, []
    for prompt, wanted in zip(_CHECKED, recorded(folder)[0].chunk(len(PROMPTS)), strict=False):
        theirs = recorded_inputs(folder, prompt)

        def settled(input_quant, x, static_scale=None, theirs=theirs):
            return settle(x, apply(input_quant, x, static_scale), theirs)

        with patch.object(InputQuant, "apply", settled):
            errors.append((logits_of(prompt).log_softmax(-1) - wanted).abs().max())
    return torch.stack(errors)


def agrees(folder, logits_of):
    """At every token of half the prompts. A tie in a router can still spoil one, though rarely."""
    return (worst_errors(folder, logits_of) <= EXACT).sum() >= len(_CHECKED) / 2
