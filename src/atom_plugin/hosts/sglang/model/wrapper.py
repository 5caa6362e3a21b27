"""Any of our models, as SGLang wants a model to look."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.pooler import Pooler, PoolingType, score_and_pool
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.runtime_context import (
    get_lora,
    get_model,
    get_parallel,
    get_schedule,
    get_server_args,
    get_spec,
)
from torch import Tensor

from atom_plugin.contract import Limits
from atom_plugin.hosts.loading import HostedModel
from atom_plugin.hosts.sglang import seams
from atom_plugin.hosts.sglang.model.sampler import OurLogSoftmax
from atom_plugin.hosts.sglang.startup.model_config import fields_of
from atom_plugin.hosts.sglang.startup.parallelism import parallelism_of
from atom_plugin.hosts.sglang.startup.speculation import asked_of
from atom_plugin.hosts.sglang.startup.uses import uses_of
from atom_plugin.models.loading import Source


class AtomModel(HostedModel):
    def __init__(self, config: Any, quant_config: Any = None) -> None:
        super().__init__()
        self.config = config
        self.logits_processor = _LogitsProcessor(config)
        self.logits_processor.do_tensor_parallel_all_gather_dp_attn = False

    def load_weights(self, _unstarted_stream: Any) -> None:
        """We read the files ourselves, so that a bad one is named."""
        self.build(takes_images=False)

    def build(self, takes_images: bool) -> Source:
        served = seams.MODEL_CONFIG.resolve()(get_server_args())
        fields, settings = fields_of(self.config), get_model()
        sizes = parallelism_of(get_parallel(), self.config)
        layers = sizes.stage_layers(self.config, seams.STAGE_LAYERS.resolve())[
            get_parallel().pp_rank
        ]
        if sizes.stages > 1:  # SGLang sizes the KV pool by these.
            self.start_layer, self.end_layer = layers.start, layers.stop
        source = Source.at(served.model_path, fields, served.revision, settings.download_dir)
        self.load(
            source,
            served.dtype,
            settings.kv_cache_dtype,
            step_limits(served.context_len),
            sizes.mesh(seams.REPLICA_RANKS.resolve()(), seams.RANKS.resolve()),
            layers,
            asked_of(seams.RESOLVED.resolve()(get_server_args()), fields),
            settings.download_dir,
            uses_of(get_lora(), served, takes_images),
        )
        return source

    def inputs(self, input_ids: Tensor, step: Any) -> Tensor:
        """What the first stage takes."""
        return input_ids

    def get_attention_sliding_window_size(self) -> int | None:
        """For SGLang's window-aware pool, which leaves the token itself out of the count."""
        windows = [state.spec.sliding_window for state in self.decoder.state.values()]
        return max((window - 1 for window in windows if window), default=None)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        pp_proxy_tensors: Any = None,
        get_embedding: bool = False,
    ) -> Any:
        step, mode = forward_batch, forward_batch.forward_mode
        replica_tokens = step.global_num_tokens_cpu or ()
        if mode.is_idle():
            self.decoder.serve_other_replicas(replica_tokens)
            nothing = positions.new_empty((0, self.config.vocab_size), dtype=torch.float32)
            return LogitsProcessorOutput(next_token_logits=nothing)
        inputs = self.inputs(input_ids, step) if self.decoder.is_first else pp_proxy_tensors.tensors
        if self.decoder.build.rope_positions is not None:
            self.decoder.set_rope_positions(step.mrope_positions)
        hidden = self.decoder.forward(inputs, replica_tokens)
        if not self.decoder.is_last:
            # SGLang would keep a copy for each graph. It ends a send before it replays another.
            in_graph = hidden.is_cuda and torch.cuda.is_current_stream_capturing()
            return PPProxyTensors(self.decoder.handed_on(len(hidden), copies=not in_graph))
        if get_embedding:
            return self._pool(hidden, step, input_ids)
        if mode.is_target_verify() or (mode.is_decode() and not step.capture_hidden_mode):
            logits = self.decoder.logits(hidden, _logits_buffer(step))
            return LogitsProcessorOutput(next_token_logits=logits)
        # A copy, since SGLang may read hidden states after the next step has run.
        with OurLogSoftmax():
            return self.logits_processor(input_ids, hidden.clone(), self.decoder, step)

    def _pool(self, hidden: Tensor, step: Any, input_ids: Tensor) -> Any:
        pooler = Pooler(PoolingType.LAST, normalize=True)
        if self.decoder.classifier:
            return score_and_pool(self.decoder.classifier, pooler, hidden, step, input_ids)
        return pooler(hidden.float(), step)


def install() -> None:
    seams.PAD_STEP.wrap(_pad_only_for_host_models)
    seams.STAGE_SELECTION.wrap(_selection_width)


def _pad_only_for_host_models(pad: Callable[[Any, Any], None], step: Any, runner: Any) -> None:
    if not isinstance(runner.model, AtomModel):
        pad(step, runner)


def _selection_width(stock: Callable[[Any], int | None], runner: Any) -> int | None:
    if not isinstance(runner.model, AtomModel):
        return stock(runner)
    selection = runner.model.decoder.received.get("topk_indices")
    return None if selection is None else selection.shape[1]


class _LogitsProcessor(LogitsProcessor):
    """SGLang picks the rows that need logits, and the decoder stands in for its head."""

    def _get_logits(
        self, hidden_states: Tensor, lm_head: Any, logits_metadata: Any, *_: Any, **__: Any
    ) -> Tensor:
        return lm_head.logits(hidden_states, _logits_buffer(logits_metadata))


def _logits_buffer(step: Any) -> Tensor | None:
    """SGLang keeps each graph's output, so all its graphs must write to this one buffer."""
    is_graphed = step.forward_mode.is_decode() or step.forward_mode.is_target_verify()
    return step.next_token_logits_buffer if is_graphed else None


def step_limits(context: int) -> Limits:
    schedule = get_schedule()
    prefill = schedule.chunked_prefill_size
    if prefill <= 0:  # No chunks: the prompt that passes the limit is still taken whole.
        prefill = schedule.max_prefill_tokens + context
    sequences = schedule.max_running_requests
    width = get_spec().speculative_num_draft_tokens or 1
    return Limits(max(prefill + sequences, sequences * width), sequences, context, width - 1)


def rope_offsets(reqs: Sequence[Any]) -> list[int]:
    """What each request adds to a generated token's position, as its images take fewer."""
    deltas = (getattr(req.multimodal_inputs, "mrope_position_delta", None) for req in reqs)
    return [0 if delta is None else int(delta) for delta in deltas]
