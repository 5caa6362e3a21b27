"""Multi-head latent attention.

Only the latent and one rotary key are cached. Instead of expanding them to each head's key and
value, we take the query into the latent's space and the result out of it. That is attention with
one KV head, whose key holds its value, and it serves prefill and decode alike.
"""

from dataclasses import dataclass

from torch import Tensor

from atom_plugin.kernels.interface import Attention, Linear, Projection
from atom_plugin.layers.attention import CachingLayer
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.indexer import Indexer, selection
from atom_plugin.layers.rotary import in_halves
from atom_plugin.quantised import Quantised, identity_like
from atom_plugin.weights.sharding import head_shares


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    query_rank: int | None
    rank: int
    plain: int  # features of a query or key that are not rotated
    rotated: int
    value: int
    scale: float
    eps: float  # of the two inner norms
    interleaved: bool  # neighbouring features are rotated together
    bias: bool
    top: int | None  # attend only to the keys that the last indexer selected


class LatentAttention(CachingLayer[Attention]):
    def __init__(
        self, build: Builder, name: str, shape: LatentShape, rotary: Tensor, indexer: Indexer | None
    ) -> None:
        self._build, self._shape, self._rotary, self._indexer = build, shape, rotary, indexer
        self.helpers = [indexer] if indexer else []
        owned, _ = head_shares(shape.heads, 1, build.ranks.rank, build.ranks.size)
        heads, key = owned.stop - owned.start, shape.rank + shape.rotated
        self.spec = build.spec(name, heads, 1, key, shape.scale, latent=shape.rank, top=shape.top)
        self.kernel = build.backend.attention(self.spec)
        self._read_inputs(name, owned)
        self._read_expansion(f"{name}.kv_b_proj.weight", owned)
        values = slice(owned.start * shape.value, owned.stop * shape.value)
        sizes = shape.hidden, shape.heads * shape.value
        self._project_out = build.backend.linear(
            build.partial_projection(f"{name}.o_proj", *sizes, shape.bias, values)
        )
        self._buffers = [
            build.buffer("latents", sum(self._widths)),
            build.buffer("queries", heads * (shape.plain + shape.rotated)),
            build.buffer("latent queries", heads * key),
            build.buffer("attended latents", heads * shape.rank),
            build.buffer("attended", heads * shape.value),
        ]
        self._selected = selection(build, shape.top) if shape.top else None

    def __call__(self, out: Tensor, x: Tensor) -> None:
        rank, plain = self._shape.rank, self._shape.plain
        both, q, latent_q, latent_out, attended = (buffer[: len(x)] for buffer in self._buffers)
        self._project_in(both, x)
        low_q, key = both.split(self._widths, dim=1)
        if self._shape.query_rank:
            self._query_norm(low_q, low_q)
            self._expand_query(q, low_q)
        else:
            q = low_q
        if self._round_latent:
            self._latent_norm(latent_out[:, :rank], key[:, :rank])
            self._round_latent(key[:, :rank], latent_out[:, :rank])
        else:
            self._latent_norm(key[:, :rank], key[:, :rank])
        if self._indexer:
            self._indexer(x, low_q)

        def heads(rows: Tensor) -> Tensor:
            return rows.unflatten(1, (self.spec.heads, -1))

        self._into_latent(heads(latent_q)[..., :rank], heads(q)[..., :plain])
        self._build.backend.copy(heads(latent_q)[..., rank:], heads(q)[..., plain:])
        self.kernel.rotate_and_cache(latent_q, key, None, self._rotary, *self.bound)
        selected = None if self._selected is None else self._selected[: len(x)]
        self.kernel.run(latent_out, latent_q, *self.bound, selected)
        self._out_of_latent(heads(attended), heads(latent_out))
        self._project_out(out, attended)

    def _read_inputs(self, name: str, heads: slice) -> None:
        build, shape = self._build, self._shape
        width, key = shape.plain + shape.rotated, shape.rank + shape.rotated

        def queries(part: str, inputs: int) -> Projection:
            own = range(heads.start, heads.stop)
            rows = in_halves(width, shape.plain, shape.rotated * shape.interleaved, own)
            return build.projection(f"{name}.{part}", shape.heads * width, inputs, rows=rows)

        if shape.query_rank:
            first = build.projection(f"{name}.q_a_proj", shape.query_rank, shape.hidden, shape.bias)
            self._query_norm = build.norm(f"{name}.q_a_layernorm", shape.query_rank, shape.eps)
            self._expand_query = build.backend.linear(queries("q_b_proj", shape.query_rank))
        else:
            first = queries("q_proj", shape.hidden)
        rows = in_halves(key, shape.rank, shape.rotated * shape.interleaved)
        second = build.projection(f"{name}.kv_a_proj_with_mqa", key, shape.hidden, shape.bias, rows)
        self._project_in, self._widths = build.side_by_side(first, second), [len(first.weight), key]
        self._latent_norm = build.norm(f"{name}.kv_a_layernorm", shape.rank, shape.eps)

    def _read_expansion(self, name: str, heads: slice) -> None:
        """The one matrix that does not stay quantised: its key half is used transposed."""
        build, shape, width = self._build, self._shape, self._shape.plain + self._shape.value
        matrix = build.matrices.view(name, shape.heads * width, shape.rank)
        matrix = matrix[heads.start * width : heads.stop * width]
        self._round_latent: Linear | None = None
        if isinstance(matrix, Quantised):
            if matrix.rounding:
                rounder = build.matrices.load(identity_like(matrix))
                self._round_latent = build.backend.linear(Projection(rounder))
            matrix = matrix.dense()
        keys, values = matrix.unflatten(0, (-1, width)).split([shape.plain, shape.value], dim=1)
        self._into_latent = build.backend.head_linear(build.checkpoint.load(keys.mT))
        self._out_of_latent = build.backend.head_linear(build.checkpoint.load(values))
