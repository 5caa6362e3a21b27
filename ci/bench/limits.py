"""What this machine can do, and so the most tokens a second that a dense model can give."""

import contextlib
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Machine(NamedTuple):
    bandwidth: float  # GB/s
    float_peak: float  # GFLOP/s
    int8_peak: float  # GOP/s


@contextlib.contextmanager
def meter():
    """Gives a function that measures the machine afresh, in about a second."""
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("limits.c"), f"{scratch}/limits"
        subprocess.run(
            ["gcc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        yield lambda: Machine(*map(float, subprocess.check_output([program]).split()))


@dataclass(frozen=True)
class Costs:
    """Of a Llama in 16 bits."""

    layer_weights: int  # of all its layers
    head_weights: int
    query_features: int  # of one token, in all its layers
    kv_bytes: int  # of one token

    @classmethod
    def of(cls, fields):
        hidden, layers = fields["hidden_size"], fields["num_hidden_layers"]
        head_dim = fields.get("head_dim") or hidden // fields["num_attention_heads"]
        queries = fields["num_attention_heads"] * head_dim
        keys = fields["num_key_value_heads"] * head_dim
        return cls(
            layer_weights=layers
            * hidden
            * (2 * queries + 2 * keys + 3 * fields["intermediate_size"]),
            head_weights=fields["vocab_size"] * hidden,
            query_features=layers * queries,
            kv_bytes=4 * layers * keys,
        )

    def operations(self, cached, new):
        """Of one sequence's step. Only its last token needs logits."""
        keys_seen = new * (cached + (new + 1) / 2)
        attention = 2 * self.query_features * keys_seen
        return 2 * (new * self.layer_weights + attention + self.head_weights)

    def seconds(self, machine, sequences, cached, new):
        """A step takes as long as the slower of its reading and its arithmetic."""
        read = 2 * (self.layer_weights + self.head_weights) + sequences * cached * self.kv_bytes
        operations = sequences * self.operations(cached, new)
        return max(read / machine.bandwidth, operations / machine.float_peak) / 1e9

    def best_score(self, machine, workload):
        """If the prompts are one step, and then all the clients decode together."""
        clients, tokens_in = workload.clients, workload.tokens_in
        first = self.seconds(machine, clients, 0, tokens_in)
        lengths = range(tokens_in, tokens_in + workload.tokens_out - 1)
        rest = sum(self.seconds(machine, clients, length, 1) for length in lengths)
        if workload.scored == "prompt":
            return tokens_in / first
        if workload.scored == "decode":
            return len(lengths) / rest
        return clients * workload.tokens_out / (first + rest)
