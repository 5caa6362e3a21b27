"""Compiles, for an AMD GPU that is not here, the kernels that the Triton back end would launch.

Usage: python -m tests.gpu.ahead_of_time ARCH DTYPE:MODEL...
It prints a line of JSON for each kernel. It needs its own process, one with no interpreter.
"""

import itertools
import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from atom_plugin.contract import (
    AttentionSpec,
    Batch,
    DeltaNetSpec,
    ExpandedHead,
    KVCache,
    Limits,
    RecurrentCache,
)
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import Call
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    GELU_TANH,
    SILU,
    DeltaNetWeights,
    ExpertChoice,
    ExpertWeights,
    LoraSpec,
    Projection,
    Routing,
    UpProjections,
)
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.triton.quantiser import Quantiser, ScaleLayout
from atom_plugin.kernels.verify.cases import CODINGS
from atom_plugin.quantised import Element, InputOrder, Quantised

# Lanes in a wave, and bytes of LDS that a workgroup may have.
ARCHITECTURES = {"gfx942": (64, 64 << 10), "gfx950": (64, 160 << 10), "gfx1201": (32, 64 << 10)}
# hidden, inner, heads, KV heads, head size, window, block size, cached tokens.
# Triton addresses a tensor of over 2 GiB with other instructions, so the caches span both kinds.
MODELS = {
    "llama-8b": (4096, 14336, 32, 8, 128, None, 16, 1 << 21),
    "shuffled": (4096, 14336, 32, 8, 128, None, 16, 1 << 19),
    "llama-405b": (16384, 53248, 128, 8, 128, None, 1, 1 << 16),
    "fp8-cache": (4096, 14336, 32, 8, 128, None, 16, 1 << 21),
    "smollm2": (576, 1536, 9, 3, 64, None, 1, 1 << 23),
    "wide-heads": (3584, 14336, 16, 8, 256, 4096, 16, 1 << 21),
    "odd-heads": (3072, 8192, 32, 32, 96, 2047, 64, 1 << 16),
}


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(op, tokens, prefills=()):
    """A step of decodes, or of `prefills`, each given as its cached and its new tokens."""
    sequences = len(prefills) or tokens
    shapes = [sequences + 1], [sequences], [tokens], [sequences, 1 << 16], [tokens]
    batch = Batch(*(meta(torch.int32, *shape) for shape in shapes), 1)
    if prefills:
        cached, new = torch.tensor(prefills).T
        batch.max_query_len, batch.seq_lens_cpu = int(new.max()), cached + new
        batch.query_start_cpu = torch.nn.functional.pad(new.cumsum(0), (1, 0))
    plan = op.new_plan(Limits(2048, 2048, 1 << 20))
    plan.update(batch)
    return plan


def latent_cache(spec):
    return KVCache.within(meta(spec.cache_dtype, 1 << 17, 1, 16, spec.head_dim), spec)


def launch_latent(gpu, dtype):
    """At GLM-5's sizes, with each kind of cache."""
    backend, float32 = TritonBackend(gpu), torch.float32
    for index_topk, fp8, sequences in [(None, False, 2), (2048, False, 2048), (2048, True, 2)]:
        spec = AttentionSpec(16, 1, 576, 0.1, dtype, latent=512, index_topk=index_topk, fp8=fp8)
        index = AttentionSpec(32, 1, 128, 1.0, dtype, latent=0, index_topk=2048, fp8=fp8)
        attention, indexer = backend.attention(spec), backend.indexer(index)
        plan, selected = planned(attention, sequences), meta(torch.int32, sequences, 2048)
        for op, each in ((indexer, index), (attention, spec)):
            cache, q = latent_cache(each), meta(dtype, sequences, each.heads * each.head_dim)
            op.rotate_and_cache(q, q[:, : each.head_dim], None, meta(float32, 9, 64), cache, plan)
            if op is indexer:
                op.select(selected, q, meta(float32, sequences, 32), cache, plan)
        attention.run(meta(dtype, sequences, 16 * 512), q, cache, plan, index_topk and selected)


def launch_expanded(gpu, dtype):
    """DeepSeek's heads and GLM-5's, on a whole prompt and on one that is taken in pieces."""
    for head, fp8 in [(ExpandedHead(192, 128), True), (ExpandedHead(256, 256), False)]:
        spec = AttentionSpec(16, 1, 576, 0.1, dtype, latent=512, fp8=fp8, expanded=head)
        op, nope = TritonBackend(gpu).attention(spec), head.key_dim - 64
        weights = UpProjections(meta(dtype, 16, 512, nope), meta(dtype, 16, head.value_dim, 512))
        q_nope, q_rope = meta(dtype, 2048, 16, head.key_dim).split([nope, 64], dim=2)
        out, plan = meta(dtype, 2048, 16 * head.value_dim), planned(
            op, 2048, [(0, 48), (4096, 2000)]
        )
        op.run_expanded(out, q_nope, q_rope, weights, latent_cache(spec), plan)


def launch_lora(gpu, dtype):
    out, token_slots = meta(dtype, 2048, 4096), meta(torch.int32, 2048)
    for rank in (8, 64):
        TritonBackend(gpu).lora(LoraSpec(4, rank, 4096, 4096, dtype))(out, out, token_slots)


def launch_hybrid(gpu, dtype):
    """Qwen3.5's own ops, for decodes and for a prefill, with drafts and without."""
    backend, float32 = TritonBackend(gpu), torch.float32
    for drafts, prefills in itertools.product((0, 3), ((), [(0, 48), (4096, 2000)])):
        spec = DeltaNetSpec(16, 32, 128, 128, 4, dtype, drafts)
        shapes = (4, spec.channels), (32,), (32,), (128,)
        op = backend.delta_net(spec, DeltaNetWeights(*(meta(float32, *s) for s in shapes), 1e-6))
        out, x = (meta(dtype, 2048, size) for size in (spec.value_size, spec.input_size))
        op.run(
            out, x, RecurrentCache(meta(float32, 4096, spec.slot_size)), planned(op, 2048, prefills)
        )
    backend.sigmoid_gate(dtype, 4096, 4096)(out, out)
    spec, axes = AttentionSpec(16, 2, 256, 0.1, dtype), meta(torch.int32, 32)
    rope = backend.multi_axis_rope(spec, meta(float32, 8192, 64), axes)
    rope(out, out[:, :512], meta(torch.int64, 2048, 3))


def launch_staging(gpu, dtype):
    """What prepares a step for AITER, whose own kernels are left out."""
    with mock.patch.object(Call, "find", lambda call: lambda **keywords: None):
        for heads, index_topk, fp8 in [(8, None, False), (32, 2048, True)]:
            options = {"latent": 512, "index_topk": index_topk, "fp8": fp8}
            spec = AttentionSpec(heads, 1, 576, 0.1, torch.bfloat16, **options)
            op = AiterBackend(replace(gpu, arch="gfx942")).attention(spec)
            out, q = (meta(spec.dtype, 32, heads * width) for width in (512, 576))
            selected = index_topk and meta(torch.int32, 32, index_topk)
            op.run(out, q, latent_cache(spec), planned(op, 32), selected)
        for head_dim, fp8 in [(128, False), (64, True)]:
            spec = AttentionSpec(32, 8, head_dim, head_dim**-0.5, dtype, fp8=fp8)
            op, q = AiterBackend(gpu).attention(spec), meta(dtype, 32, 32 * head_dim)
            cache = KVCache.within(meta(spec.cache_dtype, 1 << 15, 8, 16, 2 * head_dim), spec)
            op.run(q, q, cache, planned(op, 32))


def meta_matrix(coding, dtype, *shape):
    *outer, inputs = shape
    columns = coding.stored_columns(inputs)
    groups = *outer, -(-columns // (coding.group or columns))
    scales = meta(torch.uint8 if coding.element is Element.FP4 else coding.scale_dtype, *groups)
    order = InputOrder(meta(torch.int32, *outer[:-1], columns), inputs)
    weight = Quantised(
        coding.element,
        meta(torch.uint8, *outer, columns // coding.element.per_byte),
        scales,
        coding.group,
        dtype,
        coding.input_quant,
        input_scales=scales if coding.static else None,
        zero_points=meta(torch.uint8, *groups) if coding.zero_points else None,
        input_order=order if coding.reordered else None,
    )
    return Projection(weight)


def launch_products(gpu, coding, x):
    backend, (tokens, hidden) = TritonBackend(gpu), x.shape
    choice = ExpertChoice(x, meta(torch.int32, tokens, 8), meta(torch.float32, tokens, 8))
    linear = backend.linear(meta_matrix(coding, x.dtype, hidden, hidden))
    for rows in (x, x[:64]):  # whole, and with its inputs split
        linear(rows, rows)
    gate = meta_matrix(coding, x.dtype, 32, 512, hidden)
    down = meta_matrix(coding, x.dtype, 32, hidden, 512)
    backend.experts(ExpertWeights(gate, gate, down))(x, x, choice)


def launch_quantised(gpu, dtype):
    x = meta(dtype, 512, 6144)
    for name in ("FP8 static", "FP8 blocks", "INT8 per token", "W8A8", "MXFP4"):
        launch_products(gpu, CODINGS[name], x)
        launch_quantiser(gpu, CODINGS[name], x)


def launch_int4(gpu, dtype):
    """A prompt's tiles in each coding, and a decode's in the one that needs the most."""
    for coding in CODINGS.values():
        if coding.element is Element.INT4:
            launch_products(gpu, coding, meta(dtype, 512, 6144))
    launch_products(gpu, CODINGS["INT4 reordered"], meta(dtype, 1, 6144))


def launch_quantiser(gpu, coding, x):
    fp8 = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else torch.float8_e4m3fn
    dtype = {Element.FP8: fp8, Element.INT8: torch.int8, Element.FP4: torch.uint8}[coding.element]
    layout = {None: ScaleLayout.BY_ROW, 128: ScaleLayout.BY_GROUP, 32: ScaleLayout.TILED}
    static = meta(torch.float32) if coding.static else None
    quantiser = Quantiser(coding.input_quant, dtype, layout[coding.group], static)
    quantiser(x)
    for width in (6144, 16384):
        rows = meta(x.dtype, 512, width)
        quantiser.norm(rows[0], 1e-6)(rows, rows, rows)


def launch_everything(gpu, dtype, model):
    if model in SPECIAL:
        return SPECIAL[model](gpu, dtype)
    backend = TritonBackend(gpu)
    hidden, inner, heads, kv_heads, head_dim, sliding_window, block_size, cached = MODELS[model]

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, half = empty(512, hidden), Projection(empty(inner, hidden))
    gemma = model == "wide-heads"
    backend.norm(empty(hidden), 1e-5, weight_offset=float(gemma))(x, x)
    backend.norm(empty(hidden), 1e-5)(x, x, x)
    backend.gated_linear(half, half, GELU_TANH if gemma else SILU)(empty(512, inner), x)
    head = backend.vocabulary(empty(128256, hidden), soft_cap=30.0 if gemma else None)
    for rows in (1, 512):
        head.logits(empty(rows, 128256, dtype=torch.float32), x[:rows])

    biased = model == "odd-heads"  # and it has sinks
    count = 160 if biased else 32
    scores = empty(512, count, dtype=torch.float32)
    grouped = Routing(8, True, 2.5, scores[0], n_group=8, topk_group=4, shared=1)
    routing = grouped if biased else Routing(8)
    choice = ExpertChoice(
        scores, *(empty(512, routing.slots, dtype=d) for d in (torch.int32, scores.dtype))
    )
    router = backend.router(Projection(empty(count, hidden)), routing)
    gate, down = (
        Projection(empty(count, *shape), empty(count, shape[0]) if biased else None)
        for shape in ((inner // 8, hidden), (hidden, inner // 8))
    )
    experts = backend.experts(ExpertWeights(gate, gate, down))
    for rows in (1, 64, 512):
        chosen = ExpertChoice(*(each[:rows] for each in choice))
        router(chosen, x[:rows])
        experts(x[:rows], x[:rows], chosen)

    spec = AttentionSpec(
        heads,
        kv_heads,
        head_dim,
        0.1,
        dtype,
        sliding_window,
        fp8=model == "fp8-cache",
        soft_cap=50.0 if gemma else None,
    )
    pack = 16 // dtype.itemsize if model == "shuffled" else None
    attention = TritonAttention(spec, gpu, pack, scores[0, :heads] if biased else None)
    plan = attention.new_plan(Limits(4096, 2048, 8192))
    memory = meta(spec.cache_dtype, cached // block_size, kv_heads, block_size, 2 * head_dim)
    cache = KVCache.within(memory, spec)
    widths = [n * head_dim for n in (heads, kv_heads, kv_heads)]
    q, k, v = empty(4096, sum(widths)).split(widths, 1)
    # With the keys split and without, for a verify step and for a prompt among decodes.
    for sequences, max_query_len in itertools.product((2, 2048), (4, 100)):
        shapes = [sequences + 1], [sequences], [4096], [sequences, 8192 // block_size], [4096]
        plan.update(Batch(*(empty(*shape, dtype=torch.int32) for shape in shapes), max_query_len))
        attention.run(empty(4096, widths[0]), q, cache, plan)
    for cos_sin in (None, empty(8192, head_dim, dtype=torch.float32)):
        attention.rotate_and_cache(q, k, v, cos_sin, cache, plan)


SPECIAL = {
    "latent": launch_latent,
    "expanded": launch_expanded,
    "staging": launch_staging,
    "quantised": launch_quantised,
    "int4": launch_int4,
    "hybrid": launch_hybrid,
    "lora": launch_lora,
}


def compile_for(arch):
    target = GPUTarget("hip", arch, ARCHITECTURES[arch][0])
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


def main(arch, *problems):
    compile_for(arch)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    gpu = Gpu(torch.device("meta"), arch, 256)
    for problem in problems:
        dtype, model = problem.split(":")
        compiled.clear()
        launch_everything(gpu, getattr(torch, dtype), model)
        for kernel in compiled.values():
            print(json.dumps({"problem": problem, **describe(kernel)}), flush=True)


def describe(kernel):
    assembly = kernel.asm["amdgcn"]

    def field(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", assembly)[1])

    return {
        "kernel": kernel.name,
        "binary": len(kernel.asm["hsaco"]),
        "registers": field("vgpr_count"),
        "spills": field("vgpr_spill_count") + field("sgpr_spill_count"),
        "scratch": field("private_segment_fixed_size"),
        "lds": kernel.metadata.shared,
        "matrix_instructions": len(re.findall(r"\bv_(?:mfma|wmma)_", assembly)),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
