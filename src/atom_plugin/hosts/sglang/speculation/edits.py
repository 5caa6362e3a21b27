"""Gives each verified position the penalties, grammar and bias that it would have alone.

`inputs` is [rows, width]: each row's last sampled token, then its drafts. `logits` has one row for
each of them.
"""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import seams
from atom_plugin.hosts.sglang.scheduler.logits import grammars_may_stop, has_penalties

_REASON = "each draft gets its own penalties, grammar mask and bias"
_PENALIZERS = "sglang.srt.sampling.penaltylib"
# What SGLang 0.5's penalizers count in.
_COUNTS = {
    "BatchedFrequencyPenalizer": "cumulated_frequency_penalties",
    "BatchedPresencePenalizer": "cumulated_presence_penalties",
    "BatchedRepetitionPenalizer": "cumulated_repetition_penalties",
    "BatchedMinNewTokensPenalizer": "len_output_tokens",
}
SEAMS: tuple[Seam, ...]
if seams.BEFORE_1_0:
    _CHAIN = Seam("sglang.srt.speculative.spec_utils:GrammarTree.from_linear_chain", _REASON)
    _MASKS = Seam("sglang.srt.speculative.spec_utils:build_grammar_vocab_mask", _REASON)
    SEAMS = (
        _CHAIN,
        _MASKS,
        *(fields(f"{_PENALIZERS}:{owner}", name, _REASON)[0] for owner, name in _COUNTS.items()),
        Seam(
            "sglang.srt.sampling.sampling_batch_info"
            ":SamplingBatchInfo._apply_pre_grammar_logits_transforms",
            _REASON,
        ),
    )
else:
    _CHAIN = Seam("sglang.srt.sampling.host_verify_tree:HostVerifyTree.from_block", _REASON)
    _ROWS = Seam("sglang.srt.sampling.verify_rows:VerifyRows.block", _REASON)
    SEAMS = (
        _CHAIN,
        _ROWS,
        Seam("sglang.srt.sampling.sampling_pipeline:VerifyStep.adjust", _REASON),
    )


def are_needed(batch: Any) -> bool:
    asked = batch.sampling_info
    return _has_grammar(batch) or has_penalties(asked) or asked.logit_bias is not None


def apply(logits: Tensor, inputs: Tensor, batch: Any, runner: Any) -> None:
    chains = _CHAIN.resolve()(inputs) if _has_grammar(batch) else None
    with grammars_may_stop(logits, chains is not None and has_penalties(batch.sampling_info)):
        if seams.BEFORE_1_0:
            _apply_by_depth(logits, inputs, batch, chains)
        else:
            step = runner.sampling_pipeline.bind_verify(batch, _ROWS.resolve()(inputs))
            output = LogitsProcessorOutput(next_token_logits=logits)
            step.adjust(output, host_tree=chains, barrier=None)


def count(inputs: Tensor, sampled: Tensor, kept: Tensor, batch: Any) -> None:
    """Adds the tokens that stand to the penalties' counts."""
    if not has_penalties(batch.sampling_info):
        return
    stands = torch.arange(inputs.shape[1], device=kept.device) < kept[:, None]
    if not seams.BEFORE_1_0:
        batch.sampling_info.penalties.commit(sampled.clamp(min=0), accept_mask=stands)
        return
    # SGLang 0.5 counts a token as it is fed, not as it is sampled.
    counts = _counts(batch)
    for tokens, is_kept in zip(inputs.T, stands.T, strict=True):
        before = [each.clone() for each in counts]
        batch.penalizer_orchestrator.cumulate_output_tokens(tokens)
        for each, old in zip(counts, before, strict=True):
            torch.where(is_kept[:, None], each, old, out=each)
    if not kept.is_cpu:  # The scheduler reorders the counts on a stream of its own.
        torch.cuda.current_stream().synchronize()


def _apply_by_depth(logits: Tensor, inputs: Tensor, batch: Any, chains: Any) -> None:
    asked, by_depth = batch.sampling_info, logits.unflatten(0, inputs.shape)
    if has_penalties(asked):
        penalties, counts = batch.penalizer_orchestrator, _counts(batch)
        before = [each.clone() for each in counts]
        for depth, tokens in enumerate(inputs.T):
            penalties.cumulate_output_tokens(tokens)
            summed = dataclasses.replace(asked, penalizer_orchestrator=penalties).copy_for_forward()
            summed._apply_pre_grammar_logits_transforms(by_depth[:, depth])
        for each, old in zip(counts, before, strict=True):
            each.copy_(old)
    if chains is not None:
        build = _MASKS.resolve()
        mask = build(
            reqs=batch.reqs, tree=chains, sampling_info=asked, device=logits.device, barrier=None
        )
        if mask is not None:
            mask.apply(logits)
    if asked.logit_bias is not None:
        by_depth.add_(asked.logit_bias[:, None])


def _has_grammar(batch: Any) -> bool:
    return any(req.grammar for req in batch.reqs)


def _counts(batch: Any) -> list[Tensor]:
    penalizers = batch.penalizer_orchestrator.penalizers.values()
    return [
        getattr(each, _COUNTS[type(each).__name__]) for each in penalizers if each.is_prepared()
    ]
