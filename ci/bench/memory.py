"""Resident memory beside vLLM's CPU build, each with the same KV cache and all of it written."""

from atom_plugin.models.config_file import read_fields
from ci.bench.contenders import ours, vllm_cpu
from ci.bench.scaling import kv_bytes_per_token
from ci.bench.workloads import SIXTEEN, WARM_UP
from tests.e2e.server import SMOLLM

KV_BYTES = 256 << 20


def main():
    tokens = KV_BYTES // kv_bytes_per_token(read_fields(SMOLLM))
    us = ours(SMOLLM, "--kv-cache-memory-bytes", KV_BYTES)
    # The peer is at its leanest. It writes its whole cache when it starts, and we must be made to.
    peer = vllm_cpu(SMOLLM, "vllm-cpu", "bfloat16", "--enforce-eager", kv_bytes=KV_BYTES)
    filling = [SIXTEEN] * (tokens // (SIXTEEN.clients * SIXTEEN.tokens_in) + 1)
    print(f"| with {KV_BYTES >> 20} MiB of KV | idle, MiB | after serving, MiB |\n|---|---|---|")
    for server, workloads in ((us, filling), (peer, [WARM_UP])):
        with server.serving():
            for seed, workload in enumerate(workloads):
                workload.run(server, SMOLLM, seed)
            print(
                f"| {server.name} | {server.idle_bytes >> 20} | {server.resident_bytes() >> 20} |"
            )
