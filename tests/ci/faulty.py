"""The accuracy command over a model with a fault: python -m tests.ci.faulty FAULT ARGUMENT..."""

import dataclasses
import sys

from atom_plugin.kernels.cpu.plan import StepPlan
from atom_plugin.models import family
from ci.evaluation.__main__ import main

# Looked up on import, so that a rename fails the fast tests too.
RIGHT_TABLE, RIGHT_UPDATE = family.cos_sin_table, StepPlan.update


def wrong_rope():
    """Its base is 10% off."""
    family.cos_sin_table = lambda rope, *sizes: RIGHT_TABLE(
        rope | {"rope_theta": rope["rope_theta"] * 1.1}, *sizes
    )


def wrong_decode():
    """A decoded token is taken to be one position further on. Prefill is right."""

    def shifted(plan, batch):
        decoding = batch.max_query_len == 1
        RIGHT_UPDATE(plan, dataclasses.replace(batch, positions=batch.positions + decoding))

    StepPlan.update = shifted


FAULTS = {"none": lambda: None, "rope": wrong_rope, "decode": wrong_decode}

if __name__ == "__main__":
    FAULTS[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
