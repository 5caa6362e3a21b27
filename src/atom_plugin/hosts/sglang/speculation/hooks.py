"""Puts our speculative worker in the place of SGLang's, and keeps SGLang from reading the draft."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from atom_plugin.hosts.loading import HostedModel
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.kernels.selection import on_gpu

_ALGORITHM = "sglang.srt.speculative.spec_info:SpeculativeAlgorithm"
_POOL = "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool"
_WE_READ = "we read the draft's config ourselves"
WORKER = Seam(f"{_ALGORITHM}.create_worker", "our worker drafts and verifies")
DRAFT_STATES = Seam(f"{_ALGORITHM}.carries_draft_hidden_states", _WE_READ)
DRAFT_LAYERS = Seam(
    "sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state"
    ":_resolve_eagle_aux_hidden_state",
    _WE_READ,
)
DRAFT_ROLE = Seam("sglang.srt.managers.scheduler:roles_with_models", _WE_READ)
DRAFT_BYTES = Seam(
    "sglang.srt.model_executor.pool_configurator:_dflash_draft_cell_size",
    "beside a pool with windows, the draft's KV is budgeted there",
    ("kvc",),
)
NOTE_SLOTS = Seam(
    "sglang.srt.mem_cache.allocation:assign_req_to_token_pool_func",
    "it needs Triton",
    ("req_pool_indices", "req_to_token", "start_offset", "end_offset", "out_cache_loc"),
)
LAST_SLOTS = Seam(
    "sglang.srt.mem_cache.allocation:get_last_loc",
    "it needs Triton",
    ("req_to_token", "req_pool_indices_tensor", "prefix_lens_tensor"),
)
FINISH = Seam(
    "sglang.srt.managers.schedule_batch:Req.update_finish_state",
    "a request must stop where it would without drafts",
    ("new_accepted_len",),
)
HAS_SEEDS = Seam(
    "sglang.srt.sampling.sampling_params_pool:_any_row_with_seed",
    "SGLang 1.0 drops a request's seed under speculation",
    ("has_seed", "top_ks"),
)
SEAMS = (
    FINISH,
    LAST_SLOTS,
    WORKER,
    DRAFT_STATES,
    DRAFT_LAYERS,
    DRAFT_BYTES,
    NOTE_SLOTS,
    Seam(f"{_POOL}._init_kv_copy_and_warmup", "it would run a Triton kernel that we never need"),
    Seam(f"{_POOL}.move_kv_cache", "a move would corrupt our layout, so it must fail"),
    *(() if seams.BEFORE_1_0 else (DRAFT_ROLE, HAS_SEEDS)),
)


def install() -> None:
    HOST.check(SEAMS)
    seams.wrap_unless_handed_over(WORKER, _our_worker)
    seams.wrap_unless_handed_over(DRAFT_STATES, lambda *_: False)
    seams.wrap_unless_handed_over(DRAFT_LAYERS, lambda *_, **__: None)
    seams.wrap_unless_handed_over(DRAFT_BYTES, _draft_bytes)
    if not seams.BEFORE_1_0:
        seams.wrap_unless_handed_over(DRAFT_ROLE, _target_alone)
        seams.wrap_unless_handed_over(HAS_SEEDS, _samples_with_seed)
    if not on_gpu():
        NOTE_SLOTS.replace(_note_slots)
        LAST_SLOTS.replace(_last_slots)


def _our_worker(*_: Any) -> type:
    from atom_plugin.hosts.sglang.speculation import edits, worker

    HOST.check([*worker.SEAMS, *edits.SEAMS])
    if not hasattr(FINISH.resolve(), "__wrapped__"):  # only now: it is called for every token
        FINISH.wrap(_finish_token_by_token)
    return worker.GraphWorker if on_gpu() else worker.CpuWorker


def _draft_bytes(stock: Callable[[Any], int], kvc: Any) -> int:
    if not isinstance(kvc.model, HostedModel) or not kvc.model.speculator:
        return stock(kvc)
    return sum(each.spec.bytes_per_token for each in kvc.model.speculator.drafter.state.values())


def _finish_token_by_token(
    update: Callable[..., None], req: Any, new_accepted_len: int = 1
) -> None:
    """Given several tokens, SGLang prefers any stop string to an earlier reason to stop."""
    asked = req.sampling_params
    if new_accepted_len <= 1 or not (asked.stop_strs or asked.stop_regex_strs):
        return update(req, new_accepted_len)
    later = req.output_ids[1 - new_accepted_len :]
    del req.output_ids[1 - new_accepted_len :]
    grammar, req.grammar = req.grammar, None  # It has taken them all, and may have ended.
    for token in later:
        update(req)
        req.output_ids.append(token)
    req.grammar = grammar
    update(req)


def _samples_with_seed(
    _stock: Callable[..., bool], has_seed: np.ndarray, top_ks: np.ndarray
) -> bool:
    return bool(has_seed[top_ks > 1].any())


def _target_alone(roles_of: Callable[[Any], Any], algorithm: Any) -> Any:
    return roles_of(type(algorithm).NONE)


def _last_slots(table: Tensor, requests: Tensor, lengths: Tensor) -> Tensor:
    return table[requests, lengths - 1].to(lengths.dtype).masked_fill(lengths == 0, -1)


def _note_slots(
    requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, *_: Any
) -> None:
    rows, new, taken = table.numpy(), slots.numpy(), 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        rows[request, start:end] = new[taken : taken + end - start]
        taken += end - start
