"""The limits of vLLM's own model runners, which meet them only inside the engine and then die."""

from typing import Any

from atom_plugin.hosts.seams import Seam

_LIMITS = {
    "allowed_token_ids": "MAX_NUM_ALLOWED_TOKEN_IDS",
    "logit_bias": "MAX_NUM_LOGIT_BIAS_TOKENS",
    "stop_token_ids": "MAX_NUM_STOP_TOKEN_IDS",
}


def seams() -> dict[str, Seam]:
    """By the field that each limits. Any other platform brings a runner of its own."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        module = "vllm.v1.worker.cpu.logits_processors"
    elif current_platform.is_cuda_alike():
        module = "vllm.v1.worker.gpu.sample.logit_bias"
    else:
        return {}
    reason = "a longer list would end the engine"
    return {field: Seam(f"{module}:{name}", reason) for field, name in _LIMITS.items()}


def check_request(params: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    entries = {
        "allowed_token_ids": params.allowed_token_ids,
        "logit_bias": params.logit_bias,
        "stop_token_ids": params.all_stop_token_ids if params.min_tokens else None,
    }
    for field, seam in seams().items():
        count = len(entries[field] or ())
        if count and count > (limit := seam.resolve()):
            message = f"{field} has {count} entries, but at most {limit} are allowed"
            if field == "stop_token_ids":
                message += " with min_tokens, the model's own end-of-sequence ids included"
            raise VLLMValidationError(message, parameter=field)
