"""The `cpu` back end's attention, and its indexer."""

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.plan import StepPlan, step_of
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.quantised import Element


class Attention:
    def __init__(self, library: Library, spec: AttentionSpec, sinks: Tensor | None) -> None:
        abi.supported(spec.dtype)
        if spec.value_dim > spec.head_dim or (spec.index_topk or 0) < 0:
            raise ValueError(f"{spec} makes no sense")
        if spec.head_dim > abi.MAX_HEAD_DIM:
            raise Unsupported(f"the cpu back end takes heads of up to {abi.MAX_HEAD_DIM} features")
        if not spec.scale > 0:
            raise Unsupported(f"attention's scale must be above 0, and is {spec.scale}")
        if spec.heads % spec.kv_heads:
            raise Unsupported(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads evenly")
        self._library, self._spec, self._sinks = library, spec, sinks

    def new_plan(self, limits: Limits) -> interface.Plan:
        return StepPlan()

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cos_sin: Tensor | None,
        cache: KVCache,
        plan: interface.Plan,
    ) -> None:
        spec, tokens = self._spec, q.shape[0]
        call = abi.RotateAndCache(
            layer=self._layer(cache, plan),
            tokens=tokens,
            q=self._heads("q", q, tokens, spec.heads),
            k=self._heads("k", k, tokens, spec.kv_heads),
            v=abi.rows("v", v, spec.dtype, tokens, spec.kv_heads * spec.head_dim),
            rope_start=spec.latent or 0,
        )
        if (v is None) == (spec.latent is None):
            raise ValueError("v must be given, unless the keys hold it")
        if cos_sin is not None:
            call.angle_rows, call.angle_width = cos_sin.shape
            call.angles = abi.pointer("cos_sin", cos_sin, torch.float32, *cos_sin.shape)
            if call.rope_start + call.angle_width > spec.head_dim or not cos_sin.is_contiguous():
                raise ValueError("cos_sin must be contiguous, and no wider than a head")
        self._library.call(call)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        spec, tokens = self._spec, q.shape[0]
        call = abi.Attend(
            layer=self._layer(cache, plan),
            tokens=tokens,
            q=self._heads("q", q, tokens, spec.heads),
            out=abi.rows("out", out, spec.dtype, tokens, spec.heads * spec.value_dim),
            selected=self._selected(selected, tokens),
        )
        if self._sinks is not None:
            call.sinks = abi.pointer("sinks", self._sinks, torch.float32, spec.heads)
        self._library.call(call)

    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: interface.Plan
    ) -> None:
        heads, tokens = self._spec.heads, q.shape[0]
        self._library.call(
            abi.Select(
                layer=self._layer(cache, plan),
                tokens=tokens,
                q=self._heads("q", q, tokens, heads),
                weights=abi.rows("weights", weights, torch.float32, tokens, heads),
                selected=self._selected(selected, tokens),
            )
        )

    def _selected(self, selected: Tensor | None, tokens: int) -> abi.Rows:
        if (selected is None) == bool(self._spec.index_topk):
            raise ValueError("selected keys go with an index_topk, and only with one")
        return abi.rows("selected", selected, torch.int32, tokens, self._spec.index_topk or 0)

    def _heads(self, name: str, tensor: Tensor, tokens: int, heads: int) -> abi.Rows:
        return abi.rows(name, tensor, self._spec.dtype, tokens, heads * self._spec.head_dim)

    def _layer(self, cache: KVCache, plan: interface.Plan) -> abi.Layer:
        spec = self._spec
        blocks, _, block_size, _ = cache.keys.shape
        shape, dtype = (blocks, spec.kv_heads, block_size), abi.DTYPES[spec.dtype]
        key_scale, value_scale = spec.cache_scales if spec.fp8 else (1.0, 1.0)
        return abi.Layer(
            dtype=dtype,
            cache_dtype=abi.ELEMENTS[Element.FP8] if spec.fp8 else dtype,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            value_dim=spec.value_dim,
            sliding_window=spec.sliding_window or 0,
            index_topk=spec.index_topk or 0,
            scale=spec.scale,
            key_scale=key_scale,
            value_scale=value_scale,
            blocks=blocks,
            block_size=block_size,
            keys=abi.pages("the key cache", cache.keys, spec.cache_dtype, *shape, spec.head_dim),
            values=abi.pages(
                "the value cache", cache.values, spec.cache_dtype, *shape, spec.value_dim
            ),
            step=step_of(plan),
            soft_cap=spec.soft_cap or 0,
        )
