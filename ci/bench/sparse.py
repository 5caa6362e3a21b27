"""How the cost of sparse attention and of its indexer grows with the context, at GLM-5's sizes.

Usage: python -m ci.bench.sparse
"""

import statistics
import time
from collections import defaultdict

import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import selection
from atom_plugin.kernels.verify import paged_cases

CONTEXTS = (4096, 10240, 20480, 40960)
LATENT = AttentionSpec(64, 1, 576, 256**-0.5, torch.bfloat16, latent=512, index_topk=2048)
INDEX = AttentionSpec(32, 1, 128, 1.0, torch.bfloat16, latent=0, index_topk=2048)
LAYERS = 8  # taken in turn, so that no layer finds its keys in the CPU's cache


def decode_step(backend, context):
    """For one token: the indexer and the attention, each as a function of the layer."""
    batch, blocks = paged_cases.paged_batch(
        [(context - 1, 1)], paged_cases.VLLM_PAGING, backend.device
    )

    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=backend.device)

    indexer, attention = backend.indexer(INDEX), backend.attention(LATENT)
    plan = attention.new_plan(Limits(1, 1, context))
    plan.update(batch)
    keys, latents = (
        [KVCache.within(normal(blocks, 1, 16, spec.cached_dim), spec) for _ in range(LAYERS)]
        for spec in (INDEX, LATENT)
    )
    selected = torch.empty(1, INDEX.index_topk, dtype=torch.int32, device=backend.device)
    index_q, weights = normal(1, 32 * 128), normal(1, 32).float()
    q, out = normal(1, 64 * 576), normal(1, 64 * 512)
    return {
        "indexer": lambda layer: indexer.select(selected, index_q, weights, keys[layer], plan),
        "sparse attention": lambda layer: attention.run(out, q, latents[layer], plan, selected),
    }


def main():
    backend, times = selection.backend(), defaultdict(list)
    steps = {context: decode_step(backend, context) for context in CONTEXTS}
    for layer in list(range(LAYERS)) * 10:
        for context, ops in steps.items():
            for name, op in ops.items():
                started = time.perf_counter()
                op(layer)
                if backend.device.type == "cuda":
                    torch.cuda.synchronize()
                times[name, context].append(time.perf_counter() - started)
    print(f"{backend.name} on {backend.isa}. One layer of one decode step, in ms:\n")
    print("| context |", " | ".join(map(str, CONTEXTS)), "|\n" + "|---" * (len(CONTEXTS) + 1) + "|")
    for name in steps[CONTEXTS[0]]:
        cells = (f"{statistics.median(times[name, each]) * 1e3:.2f}" for each in CONTEXTS)
        print(f"| {name} |", " | ".join(cells), "|")
    print(f"\nBytes a token: {LATENT.bytes_per_token} a layer, {INDEX.bytes_per_token} an indexer.")


if __name__ == "__main__":
    main()
