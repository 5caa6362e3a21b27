"""Checks a request before it reaches vLLM's engine."""

from typing import Any


def check_request(params: Any) -> None:
    """vLLM's CPU runner meets these limits only inside the engine, which then dies."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu import logits_processors as runner

    stop_ids = params.all_stop_token_ids if params.min_tokens else None
    # The model's end-of-sequence ids join the stop ids later.
    limits = {
        "allowed_token_ids": (params.allowed_token_ids, runner.MAX_NUM_ALLOWED_TOKEN_IDS),
        "logit_bias": (params.logit_bias, runner.MAX_NUM_LOGIT_BIAS_TOKENS),
        "stop_token_ids": (stop_ids, runner.MAX_NUM_STOP_TOKEN_IDS // 2),
    }
    for name, (entries, limit) in limits.items():
        if len(entries or ()) > limit:
            message = f"{name} has {len(entries)} entries, but at most {limit} are allowed"
            raise VLLMValidationError(message, parameter=name)
