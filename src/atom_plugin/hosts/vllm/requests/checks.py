"""Keeps from vLLM's engine the requests that would end it, on any platform and under any model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.exceptions import VLLMClientError, VLLMValidationError
from vllm.sampling_params import SamplingParams

from atom_plugin.hosts import request_checks as checks
from atom_plugin.hosts.error_replies import ErrorReplies
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST
from atom_plugin.hosts.vllm.requests import kv_transfer, limits, lora

_PROCESS = Seam(
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    "a request that would end the engine is refused there",
    ("request_id", "prompt", "params"),
)
_APP = "vllm.entrypoints.launchers.app"
_HANDLERS = Seam(
    f"{_APP}:init_exception_handler", "a failed request is told its faulty field there", ("app",)
)


def install() -> None:
    HOST.check([_PROCESS, *limits.seams().values()])
    _PROCESS.replace(_checking(_PROCESS.resolve()))
    if _APP in sys.modules:  # Only an API server has loaded it, and only it needs to.
        HOST.check([_HANDLERS, kv_transfer.REJECTED])
        kv_transfer.REJECTED.wrap(kv_transfer.notify_if_well_formed)
        stock = _HANDLERS.resolve()

        def init_exception_handler(app: Any) -> None:
            stock(app)
            app.add_middleware(ErrorReplies, refusals=(VLLMClientError, ValueError))

        _HANDLERS.replace(init_exception_handler)


def _checking(process_inputs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(process_inputs)
    def checked(
        processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            if isinstance(params, SamplingParams):  # vLLM tokenizes or compiles these.
                texts = ("bad_words", "structured_outputs")
                checks.check_encodable({name: getattr(params, name) for name in texts})
            request = process_inputs(processor, request_id, prompt, params, *args, **kwargs)
            names = ("request_id", "session_id", "cache_salt", "priority")
            checks.check_encodable({name: getattr(request, name) for name in names})
            lora.check(request.lora_request)
            if request.sampling_params is not None:
                _check_sampling(request.sampling_params, processor.model_config)
                extras = request.sampling_params.extra_args or {}
                kv_transfer.check(processor.vllm_config, extras.get("kv_transfer_params"))
        except checks.BadRequest as fault:
            raise VLLMValidationError(str(fault), parameter=fault.field) from None
        return request

    return checked


def _check_sampling(params: SamplingParams, model: Any) -> None:
    """`params` is the engine's own copy, and already has the model's end-of-sequence ids."""
    checks.clamp_sampling(params)
    context, stops = model.max_model_len, params.all_stop_token_ids
    # A tokenizer may add one that the model lacks, and min_tokens would make an index of it.
    stops -= {token for token in stops if token >= model.get_vocab_size()}
    if params.seed is not None:
        params.seed = checks.seed_for_samples(params.seed, params.n)
    params.max_tokens = min(params.max_tokens, context)
    params.min_tokens = min(params.min_tokens, context)
    if params.thinking_token_budget is not None:
        params.thinking_token_budget = min(params.thinking_token_budget, checks.INT32_MAX)
    fields = msgspec.structs.asdict(params)
    fields["vllm_xargs, kv_transfer_params or ec_transfer_params"] = fields.pop("extra_args")
    checks.check_encodable(fields)
    limits.check_request(params)
    _check_some_token_is_allowed(params)


def _check_some_token_is_allowed(params: SamplingParams) -> None:
    """vLLM's own sampler would pick a forbidden one."""
    if not params.allowed_token_ids:
        return
    banned = {word[0] for word in params.bad_words_token_ids or () if len(word) == 1}
    if params.min_tokens and params.structured_outputs is None:  # A grammar may stop early.
        banned |= params.all_stop_token_ids
    if banned.issuperset(params.allowed_token_ids):
        problem = "are all ruled out by min_tokens or bad_words, so no token is allowed"
        raise checks.BadRequest("allowed_token_ids", problem)
