"""Ten times the usual size: ten times the clients, and ten times the prompt."""

from dataclasses import replace

from atom_plugin.models.config import read_fields
from ci.bench.contenders import ours
from ci.bench.workloads import FIRST_TOKEN, SIXTEEN, WARM_UP
from tests.e2e.server import SMOLLM


def arithmetic(fields, tokens):
    """Multiplications in one layer on a prompt, where a token sees half the keys on average."""
    hidden, head = fields["hidden_size"], fields["head_dim"]
    weights = hidden * (2 * hidden + 2 * fields["num_key_value_heads"] * head)
    return tokens * (weights + 3 * hidden * fields["intermediate_size"] + hidden * tokens)


def main():
    fields, seconds, grown = read_fields(SMOLLM), {}, {}
    kv_bytes = 4 * fields["num_hidden_layers"] * fields["num_key_value_heads"] * fields["head_dim"]
    with ours(SMOLLM).serving() as server:
        WARM_UP.run(server, SMOLLM, 0)
        FIRST_TOKEN.run(server, SMOLLM, 0)  # a whole chunk, so that every buffer has been touched
        for tokens in (700, 7000):
            before = server.resident_bytes()
            seconds[tokens] = tokens / replace(FIRST_TOKEN, tokens_in=tokens).run(server, SMOLLM, 0)
            grown[tokens] = server.resident_bytes() - before
        few, many, few_again = (
            replace(SIXTEEN, clients=n).run(server, SMOLLM, seed)
            for seed, n in enumerate((16, 160, 16))
        )
    needed = arithmetic(fields, 7000) / arithmetic(fields, 700)
    print(f"16 clients: {few:.0f} and {few_again:.0f} tokens/s. 160 clients: {many:.0f}.")
    print(
        f"From 700 to 7,000 tokens, time grows {seconds[7000] / seconds[700]:.1f} times,", end=" "
    )
    print(f"and the arithmetic {needed:.1f} times.")
    for tokens, added in grown.items():
        print(
            f"{tokens} tokens add {added >> 20} MiB, and their KV is {tokens * kv_bytes >> 20} MiB."
        )
