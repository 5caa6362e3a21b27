"""A range of a family's blocks, ready to run: a whole model, a draft or a stage of a pipeline."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor
from tqdm import tqdm

from atom_plugin.contract import LoraLimits
from atom_plugin.errors import AtomError
from atom_plugin.layers.block import Stream
from atom_plugin.layers.classifier import Classifier
from atom_plugin.layers.lora import AdapterSlots
from atom_plugin.layers.state import Provider, RecurrentProvider, State, bind, paged, recurrent
from atom_plugin.layers.vocabulary import EmbeddingAndHead
from atom_plugin.models.family import Family
from atom_plugin.models.registry import CLASSIFIERS, EMBEDDERS

# A larger step's recording is not kept: its size seldom recurs, and Python's share is negligible.
LARGEST_KEPT = 128
_MOST_RECORDINGS = 4 * LARGEST_KEPT  # Replicas that share experts need one for each mix of sizes.


class Task(Enum):
    GENERATE = auto()
    EMBED = auto()
    CLASSIFY = auto()

    @staticmethod
    def of(architecture: str) -> "Task":
        if architecture in CLASSIFIERS:
            return Task.CLASSIFY
        return Task.EMBED if architecture in EMBEDDERS else Task.GENERATE


@dataclass(frozen=True)
class Uses:
    """What a host's flags ask of a model."""

    takes_images: bool = False  # as embeddings, from the host's vision tower
    task: Task | None = None  # None is the architecture's own.
    lora: LoraLimits | None = None


@dataclass(frozen=True)
class Part:
    """Which part of a checkpoint a model is. The default is all of it."""

    prefix: str = ""  # of its state's names, to tell two models of one process apart
    layers: range | None = None
    taps: tuple[int, ...] = ()  # the layers whose input is kept, as EAGLE-3 needs
    awaits_mtp: bool = False  # The checkpoint's MTP layer is loaded next.
    uses: Uses = field(default_factory=Uses)


WHOLE = Part()


class Model:
    """A host calls `bind` once. Each step it updates its plans, then calls `forward`."""

    def __init__(self, family: Family, part: Part = WHOLE) -> None:
        config, build, hidden_size = family.config, family.build, family.hidden_size
        every_layer = range(config["num_hidden_layers"])
        layers = every_layer if part.layers is None else part.layers
        if not layers or every_layer[layers.start : layers.stop] != layers:
            raise AtomError(f"layers {layers} are not a run of the model's {len(every_layer)}")
        if any(layer not in layers for layer in part.taps):
            raise AtomError(f"the tapped layers {part.taps} are not all among {layers}")
        self.family, self.build, build.takes_images = family, build, part.uses.takes_images
        self.task = part.uses.task or Task.of(config["architectures"][0])
        build.checkpoint.nest_bare_names()
        if lora := part.uses.lora:
            tokens, fused = build.limits.tokens, build.matrices.fused
            build.adapters = AdapterSlots(build.backend, build.dtype, lora, tokens, fused)
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(every_layer)
        self.layers = layers
        self._residual = build.buffer("residual", hidden_size)
        self._normed = build.buffer("normed", hidden_size)
        self._update = build.buffer("update", hidden_size)
        # Before the ranks drift apart in loading, since a GPU spins while it waits for another.
        self._all_reduce_norm = build.tp_group.all_reduce_norm(self._update[0])
        # First, so that the largest tensor is unpacked while little else is in memory.
        self.vocabulary = EmbeddingAndHead(
            build,
            config["vocab_size"],
            hidden_size,
            tied=config.get("tie_word_embeddings", False),
            has_embedding=self.is_first,
            has_head=self.is_last,
            logit_scale=family.logit_scale,
            soft_cap=family.logit_soft_cap,
            pools=self.task is not Task.GENERATE,
        )
        self.classifier = None
        if self.task is Task.CLASSIFY:
            self.classifier = Classifier(build, len(config["id2label"]), hidden_size)
        elif self.task is Task.EMBED:
            build.checkpoint.skip("score.")
        # By the hosts' names for them: the buffers that cross to this stage, and from it.
        self.received = {} if self.is_first else self._crossing_into(layers.start)
        self._sent = {} if self.is_last else self._crossing_into(layers.stop)
        quiet = build.tp_group.rank > 0 or build.backend.device.type == "meta"
        shown = tqdm(layers, "atom: loading", unit="layer", mininterval=2, disable=quiet)
        self._blocks = {layer: family.block(f"model.layers.{layer}", layer) for layer in shown}
        self._final_norm = family.norm("model.norm")
        family.refuse_unread_windows()
        build.checkpoint.skip(*(f"model.layers.{i}." for i in every_layer if i not in layers))
        build.checkpoint.skip(*family.unused_prefixes)
        declared = {
            part.prefix + name: state
            for block in self._blocks.values()
            for name, state in block.state.items()
        }
        self.state: State = paged(declared)
        self.recurrent_state = recurrent(declared)
        self._taps = {layer: build.buffer(f"tap {layer}", hidden_size) for layer in part.taps}
        self.taps = part.taps
        self._recording = functools.lru_cache(_MOST_RECORDINGS)(self._record_blocks)

    def bind(self, provide: Provider) -> None:
        """Asks `provide` for the memory of each named state, and for the plan of its group."""
        bind(self.state, provide)
        self._recording.cache_clear()

    def bind_recurrent(self, provide: RecurrentProvider) -> None:
        """As `bind`, for the recurrent layers. Their plans are not those of the KV."""
        for name, each in self.recurrent_state.items():
            each.bind(*provide(name, each))
        self._recording.cache_clear()

    def embed(self, token_ids: Tensor) -> Tensor:
        """As a new tensor, in which a host replaces the rows of an image's placeholders."""
        self._embed(token_ids)
        return self._residual[: len(token_ids)].clone()

    def set_rope_positions(self, positions: Tensor) -> None:
        """The step's, [3, tokens] or [tokens], for a model that places images on three axes."""
        if (buffer := self.build.rope_positions) is not None:
            buffer[: positions.shape[-1]].t().copy_(positions)

    def forward(
        self, inputs: Tensor | Mapping[str, Tensor], replica_tokens: Sequence[int] = ()
    ) -> Tensor:
        """Takes token ids, embeddings or what the stage before `handed_on`. Gives hidden states.

        The last stage's are normalised for `logits`. The next step overwrites them.
        Where replicas share experts, `replica_tokens` has the size of each one's step.
        """
        if isinstance(inputs, Tensor) and inputs.is_floating_point():
            tokens = len(inputs)
            self._residual[:tokens].copy_(inputs)
        elif isinstance(inputs, Tensor):
            tokens = len(inputs)
            self._embed(inputs)
        else:
            tokens = len(inputs["hidden_states"])
            for name, buffer in self.received.items():
                buffer[:tokens].copy_(inputs[name])
        counts = tuple(replica_tokens) if self.build.shared_by_replicas else ()
        self.build.replica_tokens = counts
        is_kept = max(counts, default=tokens) <= LARGEST_KEPT
        (self._recording if is_kept else self._record_blocks)(tokens, counts)()
        return self.output(tokens)

    def serve_other_replicas(self, replica_tokens: Sequence[int]) -> None:
        """In place of `forward`, in a step in which this replica has no tokens."""
        self.build.replica_tokens, nothing = tuple(replica_tokens), self._update[:0]
        for layer in self.build.shared_by_replicas:
            layer(nothing, nothing)

    def handed_on(self, tokens: int, copies: bool = True) -> dict[str, Tensor]:
        """For the next stage. Without `copies`, the host must have sent them by the next step."""
        return {
            name: x[:tokens].clone() if copies else x[:tokens] for name, x in self._sent.items()
        }

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """fp32 [tokens, vocabulary], written to `out` if it is given."""
        return self.vocabulary.lm_head.logits(hidden, out)

    def record(self, token_ids: Tensor, logits: Tensor) -> Callable[[], None]:
        """`forward` and `logits` as one replay, from the first of these buffers to the second."""
        backend, tokens = self.build.backend, len(token_ids)
        head = functools.partial(self.logits, self.output(tokens), logits)

        def step() -> None:
            self._embed(token_ids)
            self._run_blocks(tokens)
            if self.build.tp_group.size == 1:
                head()
            else:  # The ranks' shares are gathered in tensors that move.
                backend.between_ops(head)

        return backend.record(step)

    def tapped(self, tokens: int) -> list[Tensor]:
        """Copies of the hidden states that entered each tapped layer in the last step."""
        scale = self.family.stream_scale
        return [self._taps[layer][:tokens] * scale for layer in self.taps]

    def output(self, tokens: int) -> Tensor:
        """What `forward` gave in the last step, even if a graph replayed it."""
        return (self._normed if self.is_last else self._residual)[:tokens]

    def _crossing_into(self, layer: int) -> dict[str, Tensor]:
        return {"hidden_states": self._residual, **self.family.carried_into(layer)}

    def _record_blocks(self, tokens: int, _replica_tokens: tuple[int, ...]) -> Callable[[], None]:
        return self.build.backend.record(functools.partial(self._run_blocks, tokens))

    def _embed(self, token_ids: Tensor) -> None:
        residual, scale = self._residual[: len(token_ids)], self.family.embedding_scale
        self.vocabulary.embedding.embed(residual, token_ids)
        if scale != 1:
            self.build.backend.between_ops(functools.partial(residual.mul_, scale))

    def _run_blocks(self, tokens: int) -> None:
        backend = self.build.backend
        residual, normed = self._residual[:tokens], self._normed[:tokens]
        stream = Stream(self.build, residual, normed, self._update[:tokens], self._all_reduce_norm)
        for layer, block in self._blocks.items():
            if layer in self._taps:
                backend.copy(self._taps[layer][:tokens], stream.hidden())
            block(stream)
        result = stream.normed(self._final_norm) if self.is_last else stream.hidden()
        if result is not (buffer := normed if self.is_last else residual):
            backend.copy(buffer, result)
