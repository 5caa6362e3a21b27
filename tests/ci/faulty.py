"""The accuracy command over a model with a fault: python -m tests.ci.faulty FAULT ARGUMENT..."""

import dataclasses
import sys

from atom_plugin.kernels.cpu import attention
from atom_plugin.models import decoder
from ci.evaluation.__main__ import main


def wrong_rope():
    """Its base is 10% off."""
    table = decoder.cos_sin_table
    decoder.cos_sin_table = lambda rope, *sizes: table(
        rope | {"rope_theta": rope["rope_theta"] * 1.1}, *sizes
    )


def wrong_decode():
    """A decoded token is taken to be one position further on. Prefill is right."""
    update = attention._Plan.update

    def shifted(plan, batch):
        decoding = batch.max_query_len == 1
        update(plan, dataclasses.replace(batch, positions=batch.positions + decoding))

    attention._Plan.update = shifted


if __name__ == "__main__":
    {"none": lambda: None, "rope": wrong_rope, "decode": wrong_decode}[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
