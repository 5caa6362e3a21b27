"""Races our Triton kernels with torch's in bf16, at real models' shapes, with no host.

Each side is one graph that goes through several layers, so that no weights stay in a cache.
"""

import argparse
import re
from functools import partial

import torch
import torch.nn.functional as F
from triton.testing import do_bench_cudagraph

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import cases, paged_cases
from atom_plugin.kernels.verify.measure import mapped

BF16 = torch.bfloat16
_PAST_CACHES = 2**30  # bytes. An Instinct's last cache has a quarter of that.
_MOST_LAYERS = 64
_FORMATS = ("FP8 blocks", "INT8 weights", "INT4 zero points", "MXFP4 weights")
_LLAMA = AttentionSpec(32, 8, 128, 128**-0.5, BF16)
_DEEPSEEK = AttentionSpec(16, 1, 576, 0.07, BF16, latent=512)  # on one of 8 ranks


def _layers(tensor):
    return min(_MOST_LAYERS, -(-_PAST_CACHES // tensor.nbytes))


def _normal(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda")


def _products(x, outputs):
    weight, out = _normal(outputs, x.shape[1]), _normal(len(x), outputs)
    return [partial(torch.mm, x, weight.clone().t(), out=out) for _ in range(_layers(weight))]


def scores(backend, inputs, outputs, tokens):
    """A router's or a head's. Ours are in fp32."""
    x, out, table = _normal(tokens, inputs), _normal(tokens, outputs), _normal(outputs, inputs)
    ops = [backend.vocabulary(table.clone()) for _ in range(_layers(table))]
    out = out.float()
    return [partial(op.logits, out, x) for op in ops], _products(x, outputs)


def quantised(backend, coding, inputs, outputs, tokens):
    x, out = _normal(tokens, inputs), _normal(tokens, outputs)
    layer = cases.Inputs(backend, BF16).projection(outputs, inputs, False, coding=coding)
    ops = [backend.linear(mapped(layer, torch.clone)) for _ in range(_layers(layer.weight.codes))]
    return [partial(op, out, x) for op in ops], _products(x, outputs)


def attention(backend, spec, sequences, cached, new):
    """The peer's keys are in one piece. For latents it is two products around a softmax."""
    step = [(cached, new)] * sequences
    batch, blocks = paged_cases.paged_batch(step, paged_cases.VLLM_PAGING, backend.device)
    op, tokens = backend.attention(spec), sequences * new
    plan = op.new_plan(Limits(tokens, sequences, 32768))
    plan.update(batch)
    memory = _normal(blocks, spec.kv_heads, 16, spec.cached_dim)
    q, out = (_normal(tokens, spec.heads * width) for width in (spec.head_dim, spec.value_dim))
    layers = range(_layers(memory))
    ours = [partial(op.run, out, q, KVCache.within(memory.clone(), spec), plan) for _ in layers]
    queries = _normal(sequences, spec.heads, new, spec.head_dim)
    shape = sequences, spec.kv_heads, cached + new, spec.head_dim
    if spec.latent:
        return ours, [partial(_attend_latents, queries[:, :, 0], _normal(*shape)) for _ in layers]
    attend = partial(F.scaled_dot_product_attention, is_causal=new > 1, enable_gqa=True)
    return ours, [partial(attend, queries, _normal(*shape), _normal(*shape)) for _ in layers]


def _attend_latents(queries, keys):
    return (queries @ keys[:, 0].mT).softmax(-1) @ keys[:, 0, :, : _DEEPSEEK.latent]


def races():
    for tokens in (1, 64, 4096):
        yield f"router, 7168 to 256, {tokens} tokens", scores, (7168, 256, tokens)
    for tokens in (1, 64):
        yield f"head, 4096 to 128256, {tokens} tokens", scores, (4096, 128256, tokens)
    for name in _FORMATS:
        for inputs, outputs in ((4096, 14336), (14336, 4096)):
            for tokens in (1, 64, 4096):
                shape = cases.CODINGS[name], inputs, outputs, tokens
                yield f"{name}, {inputs} to {outputs}, {tokens} tokens", quantised, shape
    yield "attention, a prompt of 4096", attention, (_LLAMA, 1, 0, 4096)
    for name, spec in (("attention", _LLAMA), ("latent attention", _DEEPSEEK)):
        for batch, keys in ((1, 8192), (64, 2048)):
            yield f"{name}, {batch} decoding at {keys}", attention, (spec, batch, keys - 1, 1)


def microseconds(layers):
    def step():
        for layer in layers:
            layer()

    return do_bench_cudagraph(step, return_mode="median") * 1e3 / len(layers)


def main():
    parser = argparse.ArgumentParser("python -m ci.bench.gpu_kernels", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="of a row")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    backend = TritonBackend(Gpu.current())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| problem | ours, us | torch, us | our speed over torch's |\n|---|---|---|---|")
    for name, race, arguments in races():
        if only.search(name):
            ours, peer = map(microseconds, race(backend, *arguments))
            print(f"| {name} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
