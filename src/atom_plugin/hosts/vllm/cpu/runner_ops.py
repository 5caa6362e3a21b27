"""The ops that vLLM's CPU runner calls, and that its official wheel is built without.

They move a few integers a request. `requests` maps each row of the step to the runner's slot for
that request, and `starts` holds the rows' offsets into the step's tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST

_OPS: dict[Seam, Callable[..., Any]] = {}


@functools.cache
def install() -> None:
    HOST.check(_OPS)
    for seam, op in _OPS.items():
        seam.replace(op)
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        # It would bind all memory to one NUMA node, but our threads use the cores of every node.
        torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
        torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):
        if not hasattr(torch.ops._C, name):  # A fallback model looks them up, but runs plain torch.
            torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor x) -> ()")


def _replaces(name: str, parameters: str) -> Callable[[Callable[..., Any]], None]:
    """The op gets numpy views of the tensors, which cost far less to index."""

    def register(op: Callable[..., Any]) -> None:
        def on_tensors(*arguments: Any) -> Any:
            result = op(*[x.numpy() if isinstance(x, torch.Tensor) else x for x in arguments])
            return None if result is None else torch.from_numpy(result)

        reason = "the official wheel lacks the op behind it"
        _OPS[Seam(f"vllm._cpu_ops:{name}_cpu", reason, tuple(parameters.split()))] = on_tensors

    return register


def _token_requests(requests: Array, starts: Array) -> Array:
    return requests.repeat(starts[1:] - starts[:-1])


def _token_positions(requests: Array, starts: Array, computed: Array) -> Array:
    shifts = computed[requests] - starts[:-1]
    return np.arange(starts[-1]) + shifts.repeat(starts[1:] - starts[:-1])


@_replaces("gather_block_table", "block_table output idx_mapping num_blocks num_reqs_padded")
def _gather_block_table(table: Array, out: Array, requests: Array, used: Array, rows: int) -> None:
    width = used[requests].max(initial=0)
    out[: len(requests), :width] = table[requests, :width]


@_replaces(
    "compute_slot_mapping",
    "block_table slot_mapping idx_mapping query_start_loc positions block_size mapping_enabled"
    " pad_slot_id",
)
def _compute_slot_mapping(
    table: Array,
    slots: Array,
    requests: Array,
    starts: Array,
    positions: Array,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill(padding)
    if enabled:
        nth_block, offset = np.divmod(positions[: starts[-1]], block_size)
        blocks = table[_token_requests(requests, starts), nth_block].astype(np.int64)
        slots[: starts[-1]] = blocks * block_size + offset


@_replaces(
    "prepare_prefill_inputs",
    "input_ids next_prefill_tokens idx_mapping query_start_loc all_token_ids prefill_len"
    " num_computed_tokens",
)
def _prepare_prefill_inputs(
    input_ids: Array,
    _for_drafts: Array,
    requests: Array,
    starts: Array,
    known_ids: Array,
    prefill_len: Array,
    computed: Array,
) -> None:
    """Decoding rows are filled too, and then overwritten with their last sampled token."""
    positions = _token_positions(requests, starts, computed)
    input_ids[: starts[-1]] = known_ids[_token_requests(requests, starts), positions]


@_replaces("prepare_pos_seq_lens", "idx_mapping query_start_loc num_computed_tokens pos seq_lens")
def _prepare_positions(
    requests: Array, starts: Array, computed: Array, positions: Array, seq_lens: Array
) -> None:
    positions[: starts[-1]] = _token_positions(requests, starts, computed)
    seq_lens.fill(0)
    seq_lens[: len(requests)] = computed[requests] + starts[1:] - starts[:-1]


@_replaces(
    "prepare_mrope_positions",
    "positions prefill_positions prefill_delta idx_mapping query_start_loc prefill_lens",
)
def _prepare_rope_positions(
    out: Array,
    of_prompts: Array,
    offsets: Array,
    requests: Array,
    starts: Array,
    prefill_len: Array,
    computed: Array,
) -> None:
    """A prompt's are stored for each axis. A generated token's are its own, plus an offset."""
    owners, positions = _token_requests(requests, starts), _token_positions(
        requests, starts, computed
    )
    stored = of_prompts.reshape(len(offsets), len(out), -1)[owners, :, positions].T
    in_prompt = positions < prefill_len[owners]
    out[:, : starts[-1]] = np.where(in_prompt, stored, positions + offsets[owners])


@_replaces(
    "combine_sampled_and_draft_tokens",
    "input_ids idx_mapping last_sampled_tokens query_start_loc seq_lens prefill_len",
)
def _feed_sampled_tokens(
    input_ids: Array,
    requests: Array,
    last_sampled: Array,
    starts: Array,
    seq_lens: Array,
    prefill_len: Array,
    *_for_drafts: Any,
) -> Array:
    """Returns the index of each row's last token, which is the one that is sampled from."""
    last = starts[1:].astype(np.int64) - 1
    decoding = seq_lens > prefill_len[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0]
    return last


@_replaces(
    "post_update",
    "idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts sampled_tokens"
    " num_sampled num_rejected query_start_loc all_token_ids total_len",
)
def _record_sampled_tokens(
    requests: Array,
    computed: Array,
    last_sampled: Array,
    _counts: None,
    sampled: Array,
    num_sampled: Array,
    num_rejected: Array,
    starts: Array | None,
    known_ids: Array,
    lengths: Array,
) -> None:
    if starts is None:  # An earlier stage has counted the step already, and marks rows to skip.
        kept = requests >= 0
        requests, sampled, num_sampled = requests[kept], sampled[kept], num_sampled[kept]
        computed[requests] -= num_rejected[kept]
    else:
        computed[requests] += starts[1:] - starts[:-1] - num_rejected
    for depth in range(sampled.shape[1]):
        (rows,) = (num_sampled > depth).nonzero()
        # A request whose row left nothing to sample may run one more step before it is ended.
        grown, tokens = requests[rows], np.maximum(sampled[rows, depth], 0)
        last_sampled[grown, 0] = tokens
        room = lengths[grown] < known_ids.shape[1]
        known_ids[grown[room], lengths[grown[room]]] = tokens[room]
        lengths[grown] += 1


@_replaces(
    "get_prompt_logprobs_token_ids",
    "num_tokens query_start_loc idx_mapping num_computed_tokens all_token_ids",
)
def _following_tokens(
    _num_tokens: int, starts: Array, requests: Array, computed: Array, known_ids: Array
) -> Array:
    following = _token_positions(requests, starts, computed) + 1
    following = np.minimum(following, known_ids.shape[1] - 1)
    return known_ids[_token_requests(requests, starts), following].astype(np.int64)


@_replaces(
    "apply_logit_bias",
    "logits expanded_idx_mapping positions num_allowed_token_ids allowed_token_ids num_logit_bias"
    " logit_bias_token_ids logit_bias min_lens num_stop_token_ids restore_when_all_masked"
    " stop_token_ids",
)
def _apply_logit_bias(
    logits: Array,
    requests: Array,
    positions: Array,
    num_allowed: Array,
    allowed_ids: Array,
    num_biased: Array,
    biased_ids: Array,
    biases: Array,
    min_lens: Array,
    num_stops: Array,
    may_stop_early: Array,
    stop_ids: Array,
    _any_may_stop_early: bool,
) -> None:
    for row, r, position in zip(logits, requests, positions, strict=True):
        if num_allowed[r]:
            allowed = allowed_ids[r, : num_allowed[r]]
            kept = row[allowed]
            row.fill(-np.inf)
            row[allowed] = kept
        row[biased_ids[r, : num_biased[r]]] += biases[r, : num_biased[r]]
        if num_stops[r] and position + 1 < min_lens[r]:
            stops = stop_ids[r, : num_stops[r]]
            hidden, row[stops] = row[stops], -np.inf
            # A grammar that has ended allows nothing else, whatever min_tokens says.
            if may_stop_early[r] and row.max() == -np.inf:
                row[stops] = hidden
