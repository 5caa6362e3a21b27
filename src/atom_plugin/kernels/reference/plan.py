"""The `reference` back end's plan, which is the host's own description of the step."""

from torch import Tensor

from atom_plugin.contract import Batch
from atom_plugin.kernels.interface import Plan


class BatchPlan:
    batch: Batch

    def update(self, batch: Batch) -> None:
        self.batch = batch

    @property
    def positions(self) -> Tensor:
        return self.batch.positions

    @property
    def block_table(self) -> Tensor:
        return self.batch.block_table


def batch_of(plan: Plan) -> Batch:
    if not isinstance(plan, BatchPlan):
        raise TypeError("the plan belongs to another back end")
    return plan.batch
