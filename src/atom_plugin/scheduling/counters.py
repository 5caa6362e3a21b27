"""What the ledger counts, and its export to the host's `/metrics`."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(slots=True)
class Counters:
    """Plain running totals, cheap to bump and to send to another process."""

    placeholders_backfilled: int = field(
        default=0, metadata={"help": "Placeholders added late, for output that found none."}
    )
    placeholders_zeroed: int = field(
        default=0, metadata={"help": "Placeholders released by preemption."}
    )
    stale_outputs: int = field(
        default=0, metadata={"help": "Outputs that landed after their request was preempted."}
    )
    requests_failed: int = field(
        default=0, metadata={"help": "Requests that the scheduler ended with a server error."}
    )


class CounterExporter:
    """Mirrors `Counters` as Prometheus counters named `atom_*_total`. Make one per process."""

    def __init__(self, registry: Any = None) -> None:
        # Imported any earlier, it would miss the directory where SGLang's processes share metrics.
        import prometheus_client

        registry = prometheus_client.REGISTRY if registry is None else registry
        self._metrics = {
            each.name: prometheus_client.Counter(
                f"atom_{each.name}", each.metadata["help"], registry=registry
            )
            for each in fields(Counters)
        }
        self._published: dict[tuple[int, str], int] = {}

    def publish(self, counters: Counters, engine: int = 0) -> None:
        """Add whatever `engine` has counted since its last call."""
        for name, metric in self._metrics.items():
            total = getattr(counters, name)
            if growth := total - self._published.get((engine, name), 0):
                metric.inc(growth)
                self._published[engine, name] = total
