"""EAGLE and EAGLE-3: one Llama block, in a checkpoint of its own."""

import torch
from torch import Tensor

from atom_plugin.errors import CheckpointError
from atom_plugin.layers.block import Stream
from atom_plugin.layers.vocabulary import LmHead, own_rows
from atom_plugin.models.heads.head import Head, HeadOutput
from atom_plugin.models.llama import Llama
from atom_plugin.models.model import Model

_BLOCK_NAMES = ("layers.0", "midlayer")


class _Eagle(Head):
    def __init__(self, family: Llama, target: Model, attention_inputs: int) -> None:
        super().__init__(family, target)
        build, config = self.build, family.config
        self._block_name = name = self._stored(*_BLOCK_NAMES, has="mlp.up_proj.weight")
        window = config.sliding_window(0, slides=False)
        self._attention = family.gqa(
            name,
            family.attention_spec(name, sliding_window=window),
            input_size=attention_inputs,
            qkv_bias=f"{name}.self_attn.q_proj.bias" in build.checkpoint,
            o_bias=f"{name}.self_attn.o_proj.bias" in build.checkpoint,
            qk_norm=family.per_head_qk_norm(name) if config["model_type"] == "qwen3" else None,
        )
        self._mlp_norm = family.norm(f"{name}.post_attention_layernorm")
        self._mlp = family.mlp(name, 0)
        self.state = {"model.layers.0.self_attn": self._attention.state[f"{name}.self_attn"]}
        embedding = f"{self._stored('embed_tokens')}.weight"
        if embedding in build.checkpoint or family.hidden_size != target.family.hidden_size:
            table = build.matrices.view(embedding, config["vocab_size"], family.hidden_size)
            self._embedding = build.backend.vocabulary(build.matrices.load(table, as_stored=True))

    def _stored(self, *spellings: str, has: str = "weight") -> str:
        """A module's name in this checkpoint."""
        names = [f"{prefix}{name}.{has}" for name in spellings for prefix in ("", "model.")]
        return self.build.checkpoint.either(*names).removesuffix(f".{has}")

    def _attend_and_feed_forward(self, stream: Stream, x: Tensor) -> None:
        stream.add(self._attention, x)
        stream.add(self._mlp, stream.normed(self._mlp_norm))


class EagleHead(_Eagle):
    """It has no norm before its attention, and none at its end."""

    def __init__(self, family: Llama, target: Model) -> None:
        if any(f"{name}.hidden_norm.weight" in family.build.checkpoint for name in _BLOCK_NAMES):
            raise CheckpointError("this is an EAGLE-3 head", "ask for EAGLE-3, not EAGLE")
        super().__init__(family, target, family.hidden_size)
        build, size, name = self.build, family.hidden_size, self._stored("fc")
        fc = build.column_parallel(name, size, 2 * size, bias=f"{name}.bias" in build.checkpoint)
        self._fc = build.backend.linear(fc)
        build.checkpoint.skip("lm_head.")  # a copy of the target's

    def _run(self, stream: Stream, joined: Tensor) -> HeadOutput:
        self._fc(stream.hidden(), joined)
        self._attend_and_feed_forward(stream, stream.hidden())
        return HeadOutput(stream.hidden(), stream.hidden())


class Eagle3Head(_Eagle):
    """It reads several of the target's layers, and attends over embedding and state together."""

    def __init__(self, family: Llama, target: Model) -> None:
        super().__init__(family, target, 2 * family.hidden_size)
        build, config, size = self.build, family.config, family.hidden_size
        tapped_size = len(target.taps) * target.family.hidden_size
        self._fc_norm = None
        if config.get("norm_before_fc"):
            self._fc_norm = family.norm(self._stored("input_norm"), tapped_size)
        self._fc = build.backend.linear(
            build.column_parallel(self._stored("fc"), size, tapped_size)
        )
        self._input_norm = family.norm(f"{self._block_name}.input_layernorm")
        self._hidden_norm = family.norm(f"{self._block_name}.hidden_norm")
        self._final_norm = family.norm(self._stored("norm"))
        self._norms_residual = config.get("norm_before_residual", False)
        self._feeds_back_normed = config.get("norm_output", False)
        self._offsets: Tensor | None = None
        self._load_vocabulary(config.get("draft_vocab_size", config["vocab_size"]))

    def target_states(self, tokens: int) -> Tensor:
        tapped = torch.cat(self._target.tapped(tokens), dim=1)
        if self._fc_norm:
            self._fc_norm(tapped, tapped)
        states = tapped.new_empty(tokens, self.family.hidden_size)
        self._fc(states, tapped)
        return states

    def target_ids(self, own_ids: Tensor) -> Tensor:
        return own_ids if self._offsets is None else own_ids + self._offsets[own_ids]

    def _run(self, stream: Stream, joined: Tensor) -> HeadOutput:
        embedded, hidden = joined.chunk(2, dim=1)
        self._input_norm(embedded, embedded)
        if not self._norms_residual:
            stream.hidden().copy_(hidden)
        self._hidden_norm(hidden, hidden)
        if self._norms_residual:
            stream.hidden().copy_(hidden)
        self._attend_and_feed_forward(stream, joined)
        normed = stream.normed(self._final_norm)
        return HeadOutput(normed, normed if self._feeds_back_normed else stream.hidden())

    def _load_vocabulary(self, own_size: int) -> None:
        build, checkpoint, config = self.build, self.build.checkpoint, self.family.config
        is_reduced = own_size != config["vocab_size"]
        if is_reduced or "lm_head.weight" in checkpoint:
            view = build.matrices.view("lm_head.weight", own_size, self.family.hidden_size)
            table = build.backend.vocabulary(build.matrices.load(own_rows(view, build.tp_group)))
            self._lm_head = LmHead(table, own_size, build.tp_group)
        checkpoint.discard(["t2d"])  # the inverse of d2t, for training
        if is_reduced or "d2t" in checkpoint:
            offsets = checkpoint.view("d2t", own_size, dtypes=["I64"])
            if not offsets.is_meta:
                ids = offsets + torch.arange(own_size, device=offsets.device)
                if ids.min() < 0 or ids.max() >= config["vocab_size"]:
                    raise CheckpointError("the head's d2t points outside its target's vocabulary")
            self._offsets = checkpoint.load(offsets, torch.int64).to(build.backend.device)
