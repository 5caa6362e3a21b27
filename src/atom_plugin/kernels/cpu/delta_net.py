"""The `cpu` back end's gated delta net."""

import torch
from torch import Tensor

from atom_plugin.contract import DeltaNetSpec, Limits, RecurrentCache
from atom_plugin.kernels import interface
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.plan import StepPlan, step_of
from atom_plugin.kernels.interface import L2_EPS, DeltaNetWeights, Unsupported


class DeltaNet:
    def __init__(self, library: Library, spec: DeltaNetSpec, weights: DeltaNetWeights) -> None:
        abi.supported(spec.dtype)
        if spec.key_dim > abi.MAX_KEY_DIM or spec.conv_width > abi.MAX_CONV_WIDTH:
            raise Unsupported(
                f"the cpu back end takes recurrent keys of up to {abi.MAX_KEY_DIM} features, and"
                f" convolutions of up to {abi.MAX_CONV_WIDTH} tokens"
            )
        if spec.value_heads % spec.key_heads:
            raise ValueError(f"{spec} makes no sense")
        self._library, self._spec, self._weights = library, spec, weights

    def new_plan(self, limits: Limits) -> interface.Plan:
        return StepPlan()

    def run(self, out: Tensor, x: Tensor, cache: RecurrentCache, plan: interface.Plan) -> None:
        spec, weights, tokens, count = self._spec, self._weights, len(x), len(cache.memory)
        abi.pointer("the state cache", cache.memory, torch.float32, count, spec.slot_size)
        stride = cache.memory.stride(0) * cache.memory.itemsize
        states, inputs, drafts, lengths = (
            abi.Rows(part.data_ptr(), stride) for part in cache.slots(spec)
        )

        def floats(name: str, *shape: int) -> int:
            abi.pointer(name, getattr(weights, name), torch.float32, *shape)
            return abi.dense(name, getattr(weights, name))

        self._library.call(
            abi.DeltaNet(
                dtype=abi.DTYPES[spec.dtype],
                key_heads=spec.key_heads,
                value_heads=spec.value_heads,
                key_dim=spec.key_dim,
                value_dim=spec.value_dim,
                conv_width=spec.conv_width,
                max_drafts=spec.max_drafts,
                conv_weight=floats("conv_weight", spec.conv_width, spec.channels),
                decay_rate=floats("decay_rate", spec.value_heads),
                dt_bias=floats("dt_bias", spec.value_heads),
                gain=floats("norm_weight", spec.value_dim),
                eps=weights.eps,
                l2_eps=L2_EPS,
                slots=count,
                block_size=cache.block_size,
                states=states,
                inputs=inputs,
                drafts=drafts,
                lengths=lengths,
                step=step_of(plan),
                tokens=tokens,
                x=abi.rows("x", x, spec.dtype, tokens, spec.input_size),
                out=abi.rows("out", out, spec.dtype, tokens, spec.value_size),
            )
        )
