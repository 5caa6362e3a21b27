"""Keeps from SGLang's scheduler the requests that would end it, on any platform and model.

SGLang answers a ValueError from here with status 400.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import GenerateReqInput, SessionParams
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_schedule
from sglang.srt.sampling.sampling_params import SamplingParams

from atom_plugin.hosts import request_checks as checks
from atom_plugin.hosts.request_checks import BadRequest
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import HOST

_MANAGER = "sglang.srt.managers.tokenizer_manager"
_NORMALISE = Seam(
    "sglang.srt.managers.io_struct:GenerateReqInput.normalize_batch_and_arguments",
    "types and counts are checked before a request is split into its samples",
)
_TOKENIZED = Seam(
    f"{_MANAGER}:TokenizerManager._create_tokenized_object",
    "a request that would end the scheduler is refused there",
    ("obj", "input_text", "input_ids"),
)

_REWRITTEN = (
    *fields(
        "sglang.srt.sampling.sampling_params:SamplingParams",
        f"{checks.CLAMPED_FIELDS} min_new_tokens stop_token_ids",
        "it is brought into the scheduler's range",
    ),
    *fields(
        "sglang.srt.managers.io_struct:GenerateReqInput",
        "is_single lora_id rid sampling_params",
        "it is put in the form that SGLang assumes",
    ),
)

MAX_SAMPLES = 16384  # SGLang 0.5 sets no limit, and copies the request for each in one go.
_SAMPLING_TYPES = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
_SESSION_TYPES = {field.name: field.type for field in msgspec.structs.fields(SessionParams)}
# SGLang derives these, and with the first set it skips its own defaults.
_DERIVED = ("is_normalized", "stop_strs", "stop_regex_strs")
# Those that hold one value, or a list with one for each prompt.
_PER_PROMPT = (
    "sampling_params",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "return_sampling_mask",
    "sampling_logprobs_mode",
    "rid",
    "lora_path",
    "custom_logit_processor",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "return_hidden_states",
)
# Lists that SGLang indexes in a batch, without checking their length.
_INDEXED_BY_SAMPLE = (
    "input_ids",
    "positional_embed_overrides",
    "modalities",
    "token_ids_logprob",
    "token_indices_to_pool",
    "multi_item_delimiter_indices",
    "video_data",
    "audio_data",
)


def install() -> None:
    HOST.check([_NORMALISE, _TOKENIZED, *_REWRITTEN])
    _NORMALISE.wrap(_check_form)
    _TOKENIZED.wrap(_check_values)


def _check_form(normalise: Callable[[Any], None], request: GenerateReqInput) -> None:
    try:
        _check_as_given(request)
        normalise(request)
        _check_as_normalised(request)
    except ValueError:
        # After a stream SGLang aborts the request's ids, and fails if it cannot read them.
        request.is_single, request.rid = False, []
        raise


def _check_as_given(request: GenerateReqInput) -> None:
    if request.lora_id is not None and not request.lora_path:
        raise BadRequest("lora_id", "is set by the server: name the adapter in lora_path")
    request.lora_id = None
    if request.input_embeds is not None and not all(map(len, request.input_embeds or [[]])):
        raise BadRequest("input_embeds", "is empty")
    _check_list_lengths(request)
    given = request.sampling_params
    if isinstance(given, list):
        request.sampling_params = [_typed_sampling(each) for each in given]
    elif given is not None:
        request.sampling_params = _typed_sampling(given)
    for name, value in (request.session_params or {}).items():
        if name not in _SESSION_TYPES:
            raise BadRequest("session_params", f"has no field {name!a}")
        request.session_params[name] = _convert(name, value, _SESSION_TYPES[name])


def _check_as_normalised(request: GenerateReqInput) -> None:
    overrides = request.positional_embed_overrides
    for each in overrides if isinstance(overrides, list) and not request.is_single else [overrides]:
        if each is not None and not hasattr(each, "positions"):
            raise BadRequest("positional_embed_overrides", "must hold embeddings and positions")
    for field in () if request.is_single else _INDEXED_BY_SAMPLE:
        values = getattr(request, field)
        if isinstance(values, list) and 0 < len(values) < len(request.rid):
            raise BadRequest(field, "must have an entry for each prompt and sample")
        if values == []:
            setattr(request, field, [None] * len(request.rid))


def _check_list_lengths(request: GenerateReqInput) -> None:
    texts = len(request.text) if isinstance(request.text, list) else None
    ids = request.input_ids
    prompts = len(ids) if ids and isinstance(ids[0], list) else None
    if request.text is None and ids is None:
        return
    if request.text is not None:
        if ids is not None and prompts != texts:
            raise BadRequest("input_ids", "must hold as many prompts as text, if both are given")
        prompts = texts
    if prompts == 0:
        raise BadRequest("text", "is an empty list, so there is no prompt")
    for field in _PER_PROMPT:
        values = getattr(request, field)
        if not isinstance(values, list):
            continue
        if prompts is None and len(values) == 1:
            setattr(request, field, values[0])
        elif len(values) < (prompts or 1) or prompts is None:
            raise BadRequest(field, f"has {len(values)} entries for {prompts or 1} prompts")


def _typed_sampling(given: dict[str, Any]) -> dict[str, Any]:
    """SGLang passes these on to its scheduler with whatever types they came in."""
    params = dict(given)
    if "seed" in params:  # as SGLang's own Ollama routes spell it
        params.setdefault("sampling_seed", params.pop("seed"))
    for name, value in params.items():
        if value is None or name not in _SAMPLING_TYPES or name in ("watermark", "custom_params"):
            continue
        if name == "stop_token_ids" and isinstance(value, list):
            value = [token for token in value if token is not None]
        params[name] = _convert(name, value, _SAMPLING_TYPES[name])
    if params.get("n") is None:
        params.pop("n", None)
    checks.check_range("n", params.get("n", 1), 1, MAX_SAMPLES)
    if params.get("sampling_seed") is not None:
        params["sampling_seed"] = checks.seed_for_samples(params["sampling_seed"], 1)
    if not isinstance(params.get("custom_params") or {}, dict):
        raise BadRequest("custom_params", "must be an object")
    for token in params.get("logit_bias") or ():
        try:
            int(token)
        except ValueError:
            raise BadRequest("logit_bias", f"has the key {token!a}, not a token id") from None
    texts = ("stop", "stop_regex", "json_schema", "regex", "ebnf", "structural_tag")
    checks.check_encodable({name: params.get(name) for name in texts})
    patterns = params.get("stop_regex") or []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise BadRequest("stop_regex", f"is not a regular expression: {error}") from None
    return params


def _convert(field: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, where that loses nothing: 5.0 for an integer, or 1 for a boolean."""
    if field == "logit_bias" and isinstance(value, dict):
        value = {str(token): bias for token, bias in value.items()}
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRequest(field, f"has the wrong type: {error}") from None
    return list(converted) if isinstance(converted, set) else converted


def _check_values(
    create: Callable[..., Any],
    manager: Any,
    request: Any,
    text: Any,
    input_ids: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config = manager.model_config
    vocab_size = config.vocab_size
    known = (*manager.sampling_params_class.__struct_fields__, "use_remaining_context")
    for name in request.sampling_params:
        if name in _DERIVED or name not in known:
            raise BadRequest("sampling_params", f"has no field {name!a}")
    # The placeholders of images and embeddings need not be tokens.
    if request.input_embeds is None and not (manager.mm_processor and request.contains_mm_input()):
        session = getattr(request, "session_params", None) or {}
        if not input_ids and not session.get("id"):
            raise BadRequest("the prompt", "is empty")
        embeddings = getattr(config, "token_id_vocab_size", vocab_size)
        checks.check_token_ids("the prompt (input_ids)", input_ids, embeddings)
    rows = request.input_embeds if isinstance(request.input_embeds, list) else ()
    if any(len(row) != config.hidden_size for row in rows):
        raise BadRequest("input_embeds", f"must have rows of {config.hidden_size} numbers")
    tokenized = create(manager, request, text, input_ids, *args, **kwargs)
    if isinstance(request, GenerateReqInput):
        _check_sampling(tokenized.sampling_params, vocab_size)
        _check_logprobs(tokenized, vocab_size)
        _check_bootstrap(tokenized)
        if request.custom_labels and manager.enable_metrics:
            _check_labels(request.custom_labels, manager.metrics_collector.labels)
        names = ("rid", "extra_key", "cache_salt", "session_id", "routing_key", "priority")
        checks.check_encodable({name: getattr(request, name) for name in names})
    return tokenized


def _check_sampling(params: SamplingParams, vocab_size: int) -> None:
    checks.clamp_sampling(params)
    params.min_new_tokens = min(params.min_new_tokens, checks.INT32_MAX)
    if stops := params.stop_token_ids:
        if params.min_new_tokens:
            checks.check_token_ids("stop_token_ids", stops, vocab_size)
        # An unknown one never matches, but a neighbour's min_new_tokens makes an index of it.
        params.stop_token_ids = {token for token in stops if 0 <= token < vocab_size} or None
    if params.max_new_tokens == 0:
        # SGLang ignores it in a batch of such requests, but not beside one that generates.
        params.temperature = 1.0


def _check_bootstrap(request: Any) -> None:
    """Where a prefill and a decode server meet. SGLang itself refuses a request with no room."""
    mode = get_disagg().disaggregation_mode
    if mode == "null" or request.bootstrap_room is None:
        return
    if mode == "decode" and not (
        isinstance(request.bootstrap_host, str) and request.bootstrap_host
    ):
        raise BadRequest("bootstrap_host", "must name the prefill server")
    for field, highest in (("bootstrap_room", 2**63 - 1), ("bootstrap_port", 65535)):
        if (value := getattr(request, field)) is not None:
            setattr(request, field, value := _convert(field, value, int))
            checks.check_range(field, value, 0, highest)


def _check_labels(labels: dict[str, str], known: dict[str, str]) -> None:
    """Prometheus would raise in the loop that delivers every request's output."""
    if unknown := sorted(labels.keys() - known.keys()):
        flag = "--tokenizer-metrics-allowed-custom-labels"
        raise BadRequest("custom_labels", f"has {unknown[0]!a}, which is not in {flag}")


def _check_logprobs(request: Any, vocab_size: int) -> None:
    checks.check_range("top_logprobs_num", request.top_logprobs_num, 0, vocab_size)
    if request.return_logprob and request.logprob_start_len < -1:
        raise BadRequest("logprob_start_len", "must be a position in the prompt, or -1")
    readouts = ["token_indices_to_pool"]
    if get_exec().features.enable_mis:  # Otherwise SGLang does not read it.
        readouts.append("multi_item_delimiter_indices")
    for field in readouts:
        positions = getattr(request, field)
        if positions is None:
            continue
        if not get_memory().disable_radix_cache or get_schedule().chunked_prefill_size > 0:
            flags = "--disable-radix-cache and --chunked-prefill-size -1"
            raise BadRequest(field, f"needs the whole prompt in one step: serve with {flags}")
        if not positions or request.sampling_params.max_new_tokens != 0:
            raise BadRequest(field, "needs at least one position, and max_new_tokens of 0")
        for position in _convert(field, positions, list[int]):
            checks.check_range(field, position, 0, len(request.input_ids or ()) - 1)
