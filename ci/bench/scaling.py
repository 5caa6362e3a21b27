"""Ten times the usual size: ten times the clients, and ten times the prompt."""

import statistics
from dataclasses import replace

from atom_plugin.models.config_file import read_fields
from ci.bench.contenders import ours
from ci.bench.workloads import FIRST_TOKEN, SIXTEEN, WARM_UP
from tests.e2e.server import SMOLLM


def arithmetic(fields, tokens):
    """Multiplications in one layer on a prompt, where a token sees half the keys on average."""
    hidden, head = fields["hidden_size"], fields["head_dim"]
    weights = hidden * (2 * hidden + 2 * fields["num_key_value_heads"] * head)
    return tokens * (weights + 3 * hidden * fields["intermediate_size"] + hidden * tokens)


def kv_bytes_per_token(fields):
    return 4 * fields["num_hidden_layers"] * fields["num_key_value_heads"] * fields["head_dim"]


def main():
    fields, seconds, grown = read_fields(SMOLLM), {700: [], 7000: []}, {}
    kv_bytes = kv_bytes_per_token(fields)
    with ours(SMOLLM).serving() as server:
        WARM_UP.run(server, SMOLLM, 0)
        FIRST_TOKEN.run(server, SMOLLM, 0)  # a whole chunk, so that every buffer has been touched
        for seed, tokens in enumerate((700, 700, 7000) * 3 + (700,)):
            before = server.resident_bytes()
            rate = replace(FIRST_TOKEN, tokens_in=tokens).run(server, SMOLLM, seed)
            seconds[tokens].append(tokens / rate)
            grown.setdefault(tokens, []).append(server.resident_bytes() - before)
        few, many, few_again = (
            replace(SIXTEEN, clients=n).run(server, SMOLLM, seed)
            for seed, n in enumerate((16, 160, 16))
        )
    needed = arithmetic(fields, 7000) / arithmetic(fields, 700)
    print(f"16 clients: {few:.0f} and {few_again:.0f} tokens/s. 160 clients: {many:.0f}.")
    taken = statistics.median(seconds[7000]) / statistics.median(seconds[700])
    print(
        f"From 700 to 7,000 tokens, time grows {taken:.1f} times, and the arithmetic {needed:.1f}."
    )
    for tokens, added in grown.items():
        mean, kv = statistics.mean(added) / 2**20, tokens * kv_bytes / 2**20
        print(f"{tokens} tokens add {mean:.0f} MiB on average, and their KV is {kv:.0f} MiB.")
