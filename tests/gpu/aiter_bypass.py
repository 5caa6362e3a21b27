"""Lets the installed AITER be imported without ROCm. For the tests only.

Its Triton kernels are the real ones, interpreted. Its assembly, CK and HIP kernels cannot run, so
each is stood in for by torch code, behind the signature that AITER's source declares.
"""

import ast
import collections
import enum
import functools
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection, Routing
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.quantised import Element, InputQuant, Quantised
from tests.gpu import interpreter

native_calls = collections.Counter()


@functools.cache
def install():
    interpreter.install()
    sys.path.append(f"{sys.prefix}/amd-aiter")  # where ci/env puts it
    spec = importlib.util.find_spec("aiter")
    assert spec, "amd-aiter is not installed: run ci/env"
    sys.modules["aiter"] = importlib.util.module_from_spec(spec)  # its __init__ never runs
    # Packages import their kernels, which ask for the device as they load.
    kernels = importlib.util.find_spec("aiter.ops.triton")
    arch_info = _load(kernels, "utils._triton.arch_info")
    arch_info.get_arch, arch_info.is_fp4_avail = lambda: "gfx942", lambda: True
    arch_info.get_device = lambda: "MI350X"  # it picks the tiles, and only this one has MXFP4's
    sys.modules["aiter.ops.enum"] = ModuleType("aiter.ops.enum")  # a compiled module
    sys.modules["aiter.ops.enum"].QuantType = enum.Enum("QuantType", "per_Token per_1x32 per_1x128")
    _load(kernels, "utils.device_info").get_num_sms = lambda: 1
    importlib.import_module("aiter.ops.triton.utils._triton").arch_info = arch_info
    for call, body in _NATIVE.items():
        module = sys.modules[call.module] = ModuleType(call.module)
        source = Path(spec.origin).parents[1] / f"{call.module.replace('.', '/')}.py"
        setattr(module, call.name, _behind(declared_signature(source, call.name), call.name, body))


def _load(package, name):
    path = Path(package.origin).parent / f"{name.replace('.', '/')}.py"
    spec = importlib.util.spec_from_file_location(f"{package.name}.{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def declared_signature(source, name):
    tree = ast.parse(source.read_text())
    *_, declared = (f.args for f in tree.body if isinstance(f, ast.FunctionDef) and f.name == name)
    required = len(declared.args) - len(declared.defaults)
    defaults = [inspect.Parameter.empty] * required + list(map(ast.unparse, declared.defaults))
    kind = inspect.Parameter.KEYWORD_ONLY  # so that a call by position fails
    return inspect.Signature(
        inspect.Parameter(argument.arg, kind, default=default)
        for argument, default in zip(declared.args, defaults, strict=True)
    )


def _behind(signature, name, body):
    def function(**keywords):
        signature.bind(**keywords)
        native_calls[name] += 1
        return body(**keywords)

    function.__signature__ = signature
    return function


def _require_dense_16_bit(*tensors):
    assert all(x.is_contiguous() and x.element_size() == 2 and x.numel() for x in tensors)


def _add_norm(out, input, residual_in, residual_out, weight, epsilon):
    _require_dense_16_bit(out, input, residual_in, residual_out, weight)
    total = input.float() + residual_in
    residual_out.copy_(total)
    out.copy_(F.rms_norm(total, weight.shape, weight.float(), epsilon))


def _gemm(A, B, bias, otype):
    _require_dense_16_bit(A, B)
    return F.linear(A.float(), B.float(), None if bias is None else bias.float()).to(otype)


def _silu_gate(out, input):
    _require_dense_16_bit(out, input)
    gate, up = input.float().chunk(2, -1)
    out.copy_(F.silu(gate) * up)


def _decode(Q, K, V, block_tables, context_lens, block_tables_stride0, out_):
    """AITER documents K as [blocks, heads, D/x, block, x], V as [blocks, heads, block/x, D, x]."""
    _require_dense_16_bit(Q, out_, K[0, 0], V[0, 0])
    assert K.shape[2:] == (16, 16, 8) and V.shape[2:] == (2, 128, 8)
    assert K.stride()[:2] == V.stride()[:2]  # it is given K's only
    assert block_tables.dtype == context_lens.dtype == torch.int32
    assert block_tables.stride() == (block_tables_stride0, 1)
    for row, length in enumerate(context_lens.tolist()):
        blocks = block_tables[row, : -(-length // 16)]
        keys = K[blocks].permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)[:, :length].float()
        values = V[blocks].permute(1, 0, 2, 4, 3).flatten(1, 3)[:, :length].float()
        scores = Q[row].float().unflatten(0, (len(keys), -1)) @ keys.mT * 128**-0.5
        out_[row] = (scores.softmax(-1) @ values).flatten(0, 1)


def _latent_decode(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, **how):
    _require_dense_16_bit(q, kv_buffer, o)
    assert all(
        x.dtype == torch.int32 for x in (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)
    )
    assert kv_buffer.shape[1:] == (1, 1, 576) and qo_indptr.tolist() == list(range(len(q) + 1))
    for row in range(len(q)):
        keys = kv_buffer[kv_indices[kv_indptr[row] : kv_indptr[row + 1]], 0, 0].float()
        o[row] = (q[row].float() @ keys.T * how["sm_scale"]).softmax(-1) @ keys[:, :512]


def _shuffle_scales(scale):
    """It only has to be undone by `_coded`, which shows that each scale went through it once."""
    assert scale.ndim == 2 and scale.dtype == torch.uint8
    return scale.flip(0)


def _coded(codes, scales, quant_type):
    group = {"per_Token": None, "per_1x32": 32, "per_1x128": 128}[quant_type.name]
    element = Element.FP4 if codes.dtype == torch.float4_e2m1fn_x2 else Element.FP8
    if element is Element.FP4:
        assert scales.dtype == torch.float8_e8m0fnu
        scales = scales.view(torch.uint8).flip(0).unflatten(0, codes.shape[:2])
    else:
        scales = scales.repeat_interleave(group or 1, dim=1)
    if codes.dtype == torch.float8_e4m3fnuz:
        codes, scales = (codes.float() * 2).to(torch.float8_e4m3fn), scales / 2
    input_quant = InputQuant(element, group)
    return Quantised(element, codes.view(torch.uint8), scales, group, torch.bfloat16, input_quant)


def _choose(weights, ids, scores, routing):
    assert all(x.is_contiguous() for x in (weights, ids, scores)) and ids.dtype == torch.int32
    identity = Projection(torch.eye(scores.shape[1]))
    ReferenceBackend().router(identity, routing)(ExpertChoice(scores, ids, weights), scores)


def _softmax_routing(topk_weights, topk_indices, token_expert_indices, gating_output, need_renorm):
    assert token_expert_indices.shape == topk_indices.shape
    _choose(topk_weights, topk_indices, gating_output, Routing(topk_indices.shape[1], need_renorm))


def _sigmoid_routing(gating_output, correction_bias, topk_weights, topk_ids, **how):
    assert correction_bias.dtype == gating_output.dtype
    weighing = how["need_renorm"], how["routed_scaling_factor"], correction_bias
    routing = Routing(topk_ids.shape[1], *weighing, how["num_expert_group"], how["topk_group"])
    _choose(topk_weights, topk_ids, gating_output, routing)


def _fused_experts(hidden_states, w1, w2, topk_weight, topk_ids, quant_type=None, **scales):
    """w1 is each expert's gate, then its up projection. Both come through AITER's own shuffle."""
    _require_dense_16_bit(hidden_states, *(() if quant_type else (w1, w2)))
    assert (topk_weight.dtype, topk_ids.dtype) == (torch.float32, torch.int32)

    def plain(w, name):
        assert w.is_shuffled
        tiles = w.view(torch.uint8).view(len(w), w.shape[1] // 16, -1, 16, 16)
        w = tiles.transpose(2, 3).reshape(*w.shape[:2], -1).view(w.dtype)
        return _coded(w, scales[name], quant_type) if quant_type else w

    both, inner = plain(w1, "w1_scale"), w1.shape[1] // 2
    parts = both[:, :inner], both[:, inner:], plain(w2, "w2_scale")
    weights = ExpertWeights(*map(Projection, parts))
    out = torch.empty_like(hidden_states)
    ReferenceBackend().experts(weights)(
        out, hidden_states, ExpertChoice(None, topk_ids, topk_weight)
    )
    return out


_NATIVE = {
    calls.SOFTMAX_ROUTING: _softmax_routing,
    calls.SIGMOID_ROUTING: _sigmoid_routing,
    calls.FUSED_EXPERTS: _fused_experts,
    calls.ADD_NORM: _add_norm,
    calls.LATENT_DECODE: _latent_decode,
    calls.SHUFFLE_SCALES: _shuffle_scales,
    calls.GEMM: _gemm,
    calls.SILU_GATE: _silu_gate,
    calls.ASSEMBLY_DECODE: _decode,
}
