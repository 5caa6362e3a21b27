"""The `cpu` back end's rotation by positions on three axes."""

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.interface import ROPE_AXES


class MultiAxisRope:
    def __init__(
        self, library: Library, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
    ) -> None:
        if 2 * len(axes) > min(spec.head_dim, abi.MAX_HEAD_DIM) or any(
            axis not in range(ROPE_AXES) for axis in axes.tolist()
        ):
            raise ValueError("the axes must be among the three, and no more than a head has pairs")
        self._library, self._spec = library, spec
        self._cos_sin, self._axes = cos_sin.contiguous(), axes

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> None:
        spec, tokens, rows, pairs = self._spec, len(q), len(self._cos_sin), len(self._axes)
        self._library.call(
            abi.MultiAxisRope(
                dtype=abi.DTYPES[spec.dtype],
                tokens=tokens,
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                q=abi.rows("q", q, spec.dtype, tokens, spec.heads * spec.head_dim),
                k=abi.rows("k", k, spec.dtype, tokens, spec.kv_heads * spec.head_dim),
                positions=abi.rows("positions", positions, torch.int64, tokens, ROPE_AXES),
                angles=abi.pointer("cos_sin", self._cos_sin, torch.float32, rows, 2 * pairs),
                axes=abi.pointer("axes", self._axes, torch.int32, pairs),
                angle_rows=rows,
                angle_width=2 * pairs,
            )
        )
