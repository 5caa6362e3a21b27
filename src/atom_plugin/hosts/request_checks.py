"""Checks on a request's values that hold under either host, made before it reaches the engine.

An engine keeps these values in fixed-width tensors, and an error there ends every request. So a
value with a clear meaning is brought into range, and any other is refused by name.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

FLOAT32_MAX = 3.4028234663852886e38
CLAMPED_FIELDS = "repetition_penalty temperature top_p top_k stream_interval logit_bias"
INT32_MAX = 2**31 - 1
# Past these, a factor or a bias already decides the token, and soon overflows a float32 logit.
_SMALLEST, _LARGEST = 1e-30, 1e30


class BadRequest(ValueError):
    """The client's fault, to be answered with status 400."""

    def __init__(self, field: str, problem: str) -> None:
        self.field = field.encode(errors="backslashreplace").decode()
        super().__init__(f"{self.field} {problem}")


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < vocab_size:
            problem = f"has token id {token}, which is out of vocabulary (0 to {vocab_size - 1})"
            raise BadRequest(field, problem)


def check_range(field: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise BadRequest(field, f"must be between {lowest} and {highest}, not {value}")


def clamp_sampling(params: Any) -> None:
    """Bring into range the fields that both hosts' `SamplingParams` spell alike."""
    if params.repetition_penalty > FLOAT32_MAX:
        raise BadRequest("repetition_penalty", f"must be at most {FLOAT32_MAX:.2g}")
    params.repetition_penalty = max(params.repetition_penalty, _SMALLEST)
    params.temperature = min(params.temperature, _LARGEST)
    params.top_p = max(params.top_p, _SMALLEST)
    params.top_k = min(params.top_k, 2**30)  # more than any vocabulary
    if params.stream_interval is not None:
        params.stream_interval = max(min(params.stream_interval, INT32_MAX), 0)
    if params.logit_bias:
        params.logit_bias = {token: _bias(bias) for token, bias in params.logit_bias.items()}


def _bias(bias: float) -> float:
    if bias < -FLOAT32_MAX:
        return -math.inf
    if bias > _LARGEST:
        return _LARGEST
    if math.isnan(bias):
        raise BadRequest("logit_bias", "must not hold NaN")
    return float(bias)


def seed_for_samples(seed: int, samples: int) -> int:
    """A seed that fits 64 signed bits when counted up for each sample. One that does is kept."""
    highest = 2**63 - samples
    return seed if -(2**63) <= seed <= highest else seed % highest


def check_encodable(fields: Mapping[str, Any]) -> None:
    """JSON allows values that neither a tokenizer nor a message between processes can carry."""
    pending: list[tuple[str, Any]] = [(field, [field, each]) for field, each in fields.items()]
    while pending:
        field, value = pending.pop()
        if isinstance(value, str):
            if not _is_unicode(value):
                raise BadRequest(field, "holds half of a surrogate pair, which is not Unicode text")
        elif isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise BadRequest(field, "holds an integer that does not fit in 64 bits")
        elif isinstance(value, (list, tuple)):
            pending += [(field, each) for each in value]
        elif isinstance(value, dict):
            pending += [(f"{field}.{key}", [key, each]) for key, each in value.items()]
        elif dataclasses.is_dataclass(value):
            pending.append((field, vars(value)))


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
