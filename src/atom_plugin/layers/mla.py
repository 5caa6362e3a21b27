"""Multi-head latent attention (MLA).

Only the latent and one RoPE key are cached. In the absorbed form we do not expand them to each
head's key and value, but take the query into the latent's space and the result out of it. That is
attention with one KV head, whose key holds its value. It can serve every token, but a GPU's kernel
takes prefills in the expanded form, where they cost less.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atom_plugin.contract import ExpandedHead
from atom_plugin.kernels.interface import (
    ExpandingAttention,
    Linear,
    Projection,
    TokenRun,
    UpProjections,
)
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.indexer import Indexer, topk_indices
from atom_plugin.layers.rope import neox_order
from atom_plugin.layers.state import PagedKV
from atom_plugin.quantised import Quantised
from atom_plugin.weights.sharding import head_shares


@dataclass(frozen=True, kw_only=True)
class MlaConfig:
    hidden_size: int
    num_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    rms_norm_eps: float
    rope_interleave: bool  # neighbouring features are rotated together
    attention_bias: bool
    index_topk: int | None  # attend only to the keys that the last indexer selected

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def cached_dim(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim


class LatentAttention:
    def __init__(
        self, build: Builder, name: str, config: MlaConfig, cos_sin: Tensor, indexer: Indexer | None
    ) -> None:
        self._build, self._config, self._cos_sin, self._indexer = build, config, cos_sin, indexer
        own, _ = head_shares(config.num_heads, 1, build.tp_group.rank, build.tp_group.size)
        heads, v_head_dim = own.stop - own.start, config.v_head_dim
        spec = build.attention_spec(
            name,
            heads=heads,
            kv_heads=1,
            head_dim=config.cached_dim,
            scale=config.scale,
            latent=config.kv_lora_rank,
            index_topk=config.index_topk,
            expanded=ExpandedHead(config.qk_head_dim, v_head_dim),
        )
        self._kv = PagedKV(spec, build.backend.attention(spec))
        self.state = {name: self._kv, **(indexer.state if indexer else {})}
        self._load_input_projections(name, own)
        self._absorb_kv_b_proj(f"{name}.kv_b_proj.weight", own)
        self._o_proj = build.row_parallel(
            f"{name}.o_proj",
            config.hidden_size,
            config.num_heads * v_head_dim,
            config.attention_bias,
            slice(own.start * v_head_dim, own.stop * v_head_dim),
        )
        self._buffers = [
            build.buffer("latents", sum(self._sizes)),
            build.buffer("queries", heads * config.qk_head_dim),
            build.buffer("latent queries", heads * config.cached_dim),
            build.buffer("attended latents", heads * config.kv_lora_rank),
            build.buffer("attended", heads * v_head_dim),
        ]
        self._topk_indices = topk_indices(build, config.index_topk) if config.index_topk else None

    def __call__(self, out: Tensor, x: Tensor) -> None:
        rank, nope = self._config.kv_lora_rank, self._config.qk_nope_head_dim
        qkv_a, q, latent_q, latent_out, attended = (buffer[: len(x)] for buffer in self._buffers)
        cache, plan = self._kv.binding
        self.input_proj(qkv_a, x)
        q_a, key = qkv_a.split(self._sizes, dim=1)
        if self._config.q_lora_rank:
            self._q_a_norm(q_a, q_a)
            self._q_b_proj(q, q_a)
        else:
            q = q_a
        if self._quantise_latent:
            self._kv_a_norm(latent_out[:, :rank], key[:, :rank])
            self._quantise_latent(key[:, :rank], latent_out[:, :rank])
        else:
            self._kv_a_norm(key[:, :rank], key[:, :rank])
        if self._indexer:
            self._indexer(x, q_a)

        def heads(rows: Tensor) -> Tensor:
            return rows.unflatten(1, (self._kv.spec.heads, -1))

        q_nope, q_rope = heads(q)[..., :nope], heads(latent_q)[..., rank:]
        kernel: Any = self._kv.kernel
        self._build.backend.copy(q_rope, heads(q)[..., nope:])
        kernel.rotate_and_cache(latent_q, key, None, self._cos_sin, cache, plan)
        absorbed = [TokenRun(slice(0, len(x)), plan)]
        if self._up_projections:
            absorbed = kernel.run_expanded(
                attended, q_nope, q_rope, self._up_projections, cache, plan
            )
        for rows, own_plan in absorbed:
            selected = None if self._topk_indices is None else self._topk_indices[rows]
            self._w_uk(heads(latent_q[rows])[..., :rank], q_nope[rows])
            kernel.run(latent_out[rows], latent_q[rows], cache, own_plan, selected)
            self._w_uv(heads(attended[rows]), heads(latent_out[rows]))
        self._o_proj(out, attended)

    def _load_input_projections(self, name: str, heads: slice) -> None:
        build, config = self._build, self._config
        hidden_size, bias, eps = config.hidden_size, config.attention_bias, config.rms_norm_eps
        interleaved = config.qk_rope_head_dim if config.rope_interleave else 0

        def queries(part: str, inputs: int) -> Projection:
            own, outputs = range(heads.start, heads.stop), config.num_heads * config.qk_head_dim
            rows = neox_order(config.qk_head_dim, config.qk_nope_head_dim, interleaved, own)
            return build.column_parallel(f"{name}.{part}", outputs, inputs, rows=rows)

        if rank := config.q_lora_rank:
            q_a_proj = build.column_parallel(f"{name}.q_a_proj", rank, hidden_size, bias)
            self._q_a_norm = build.norm(f"{name}.q_a_layernorm", rank, eps)
            self._q_b_proj = build.merged_linear(queries("q_b_proj", rank))
            self._q_a_norm.feeds(self._q_b_proj)
        else:
            q_a_proj = queries("q_proj", hidden_size)
        rows = neox_order(config.cached_dim, config.kv_lora_rank, interleaved)
        kv_a_proj = build.column_parallel(
            f"{name}.kv_a_proj_with_mqa", config.cached_dim, hidden_size, bias, rows
        )
        self.input_proj = build.merged_linear(q_a_proj, kv_a_proj)
        self._sizes = [len(q_a_proj.weight), config.cached_dim]
        self._kv_a_norm = build.norm(f"{name}.kv_a_layernorm", config.kv_lora_rank, eps)

    def _absorb_kv_b_proj(self, name: str, heads: slice) -> None:
        """The one matrix that does not stay quantised: its key half, W_UK, is used transposed."""
        build, config = self._build, self._config
        halves = [config.qk_nope_head_dim, config.v_head_dim]
        width = sum(halves)
        view = build.matrices.view(name, config.num_heads * width, config.kv_lora_rank)
        matrix = build.matrices.unpacked(view[..., heads.start * width : heads.stop * width, :])
        self._quantise_latent: Linear | None = None
        if isinstance(matrix, Quantised):
            if matrix.input_quant:
                self._quantise_latent = build.backend.input_rounding(matrix)
            matrix = matrix.dense()
        w_uk, w_uv = matrix.unflatten(0, (-1, width)).split(halves, dim=1)
        w_uk, w_uv = (build.checkpoint.load(w).to(build.backend.device) for w in (w_uk.mT, w_uv))
        self._w_uk, self._w_uv = build.backend.head_linear(w_uk), build.backend.head_linear(w_uv)
        expands = isinstance(self._kv.kernel, ExpandingAttention)
        self._up_projections = UpProjections(w_uk, w_uv) if expands else None
