"""The `cpu` back end's plan."""

import ctypes

from atom_plugin.contract import Batch
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.interface import Plan


class StepPlan:
    """Points at the host's own index tensors, so a step copies nothing."""

    def __init__(self) -> None:
        self.step = abi.Step()

    def update(self, batch: Batch) -> None:
        sequences, tokens = batch.seq_lens.shape[0], batch.slots.shape[0]
        table = batch.block_table
        self.step.__init__(  # type: ignore[misc]
            sequences=sequences,
            tokens=tokens,
            query_start=abi.indices("query_start", batch.query_start, sequences + 1),
            seq_lens=abi.indices("seq_lens", batch.seq_lens, sequences),
            positions=abi.indices("positions", batch.positions, tokens),
            slots=abi.indices("slots", batch.slots, tokens),
            block_table=abi.indices("block_table", table, sequences, table.shape[-1]),
            table_width=table.shape[-1],
            table_step=table.stride(0),
        )
        self.positions, self.block_table = batch.positions, table
        self._pointed_to = batch.query_start, batch.seq_lens, batch.positions, batch.slots, table


def step_of(plan: Plan) -> int:
    """The address at which a recorded call finds each step."""
    if not isinstance(plan, StepPlan):
        raise TypeError("the plan belongs to another back end")
    return ctypes.addressof(plan.step)
