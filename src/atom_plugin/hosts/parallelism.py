"""How a server's flags divide it into processes, and which divisions we serve."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from atom_plugin.contract import Mesh
from atom_plugin.errors import AtomError
from atom_plugin.hosts import tensor_parallel
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.hand_over import is_our_hybrid, is_ours
from atom_plugin.hosts.hf_config import fields_of
from atom_plugin.models import hybrid
from atom_plugin.models.config import Config
from atom_plugin.models.config_file import served_text
from atom_plugin.weights.sharding import check_expert_split

# A host's own rule. It takes the layers, a stage and the stages, and gives that stage's bounds.
Partition = Callable[[int, int, int], tuple[int, int]]
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


@dataclass(frozen=True)
class Parallelism:
    tp_size: int = 1  # the ranks that divide one replica's heads
    stages: int = 1
    replicas: int = 1
    ep_size: int = 1
    replicas_share_experts: bool = False
    nodes: int = 1
    local_processes: int = 1  # that run the model on this machine

    def stage_layers(self, hf_config: Any, partition: Partition) -> list[range]:
        layers = served_text(hf_config).num_hidden_layers
        stages = [range(*partition(layers, each, self.stages)) for each in range(self.stages)]
        if not all(stages):
            raise AtomError(
                f"{layers} layers in {self.stages} pipeline stages leave a stage without any",
                f"choose from 1 to {layers} stages, with a layer in each",
            )
        for each in stages if is_our_hybrid(hf_config) else ():
            hybrid.require_both_kinds(Config(fields_of(hf_config)), each)
        return stages

    def mesh(self, tp_group: Any, replicas_group: Callable[[], Any]) -> Mesh:
        """Both groups are the host's own. Every rank must ask."""

        def ours(group: Any) -> Any:
            return tensor_parallel.fastest_group(group, self.local_processes)

        across = ours(replicas_group()) if self.replicas_share_experts else None
        return Mesh(ours(tp_group), across, self.ep_size)

    def check_sizes(self, hf_config: Any, partition: Partition) -> None:
        """Of a model of ours, before any process is started for it."""
        if self.tp_size > 1:
            tensor_parallel.check_heads(served_text(hf_config), self.tp_size)
        if self.stages > 1 or is_our_hybrid(hf_config):
            self.stage_layers(hf_config, partition)
        if self.ep_size > 1:
            check_expert_split(expert_count(hf_config), self.ep_size)


@dataclass(frozen=True)
class Flags:
    """In the host's spelling, the flag that asks for each. It is empty if none does."""

    tensor_parallel: str
    stages: str
    replicas: str
    lockstep: str  # for replicas that must run every step together
    nodes: str
    kv_transfer: str
    speculation: str

    def check(self, hf_config: Any) -> None:
        if not is_ours(hf_config):
            others = self.stages, self.replicas, self.nodes, self.kv_transfer
            refuse(
                {
                    Feature.TENSOR_PARALLEL: self.tensor_parallel,
                    Feature.SCALE_OUT: " and ".join(filter(None, others)),
                }
            )
        refuse_together(self.speculation, [self.stages, self.lockstep, self.kv_transfer])
        if self.kv_transfer and is_our_hybrid(hf_config):
            raise AtomError(
                "we do not transfer or offload recurrent state", f"drop {self.kv_transfer}"
            )


def refuse_together(flag: str, others: Iterable[str]) -> None:
    if flag and (other := next(filter(None, others), None)):
        raise AtomError(f"{flag} cannot be combined with {other}", "drop one of them")


def expert_count(hf_config: Any) -> int:
    """In each layer that has any."""
    return next(
        filter(None, (getattr(served_text(hf_config), key, 0) for key in _EXPERT_COUNTS)), 0
    )
