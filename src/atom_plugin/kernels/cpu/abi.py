"""csrc/abi.h, field for field, and the checks that a tensor passes before its pointer crosses."""

from collections.abc import Iterable
from ctypes import Structure, c_double, c_int64, c_uint64, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor

from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.quantised import Element

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ELEMENTS = {Element.FP8: 3, Element.INT8: 4, Element.FP4: 5, Element.INT4: 6}
PANEL, UNIT, CHUNK, MAX_SPAN = 16, 32, 32, 256
MAX_HEAD_DIM, MAX_INDEX_HEADS, MAX_EXPERTS = 576, 128, 1024
MAX_KEY_DIM, MAX_CONV_WIDTH, MAX_LORA_RANK = 256, 16, 512
MAX_IDS = 4096


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    """Each structure also has empty `__slots__`, or ctypes would take a misspelt field silently."""
    return [(name, kind) for names, kind in groups for name in names.split()]


class Rows(Structure):
    __slots__ = ()
    _fields_ = _fields(("data", c_void_p), ("stride", c_int64))


class Indices(Structure):
    __slots__ = ()
    _fields_ = _fields(("data", c_void_p), ("wide", c_int64))


class InputQuant(Structure):
    __slots__ = ()
    _fields_ = _fields(("element group power_of_two", c_int64), ("scale", c_void_p))


class Weights(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("panels", c_void_p),
        ("dtype element inputs outputs span gated", c_int64),
        ("bias", c_void_p),
        ("scale soft_cap slope cubic limit offset", c_double),
        ("input_quant", InputQuant),
        ("scale_dtype has_zero_points", c_int64),
        ("input_order", c_void_p),
        ("bytes", c_int64),
    )


class Pack(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("weights", Weights), ("source scales zero_points", Rows), ("is_up", c_int64)
    )


class Embed(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("weights", Weights), ("first total tokens", c_int64), ("ids", Indices), ("out", Rows)
    )


class Linear(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("weights", Weights),
        ("tokens out_dtype", c_int64),
        ("x out", Rows),
        ("token_slots", c_void_p),
        ("updates", Rows),
    )


class HeadLinear(Structure):
    __slots__ = ()
    _fields_ = _fields(("first", Linear), ("heads x_step out_step", c_int64))


class Norm(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype tokens heads width", c_int64),
        ("weight bias", c_void_p),
        ("eps weight_offset", c_double),
        ("x residual out", Rows),
    )


class Route(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("tokens experts top_k shared n_group topk_group renormalize", c_int64),
        ("scale", c_double),
        ("correction_bias", c_void_p),
        ("scores ids weights", Rows),
    )


class Experts(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("gate_up down", Weights),
        ("first count total tokens slots", c_int64),
        ("x out ids weights", Rows),
    )


class Step(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("sequences tokens", c_int64),
        ("query_start seq_lens positions slots block_table", Indices),
        ("table_width table_step", c_int64),
    )


class Pages(Structure):
    __slots__ = ()
    _fields_ = _fields(("data", c_void_p), ("block_stride head_stride token_stride", c_int64))


class Layer(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype cache_dtype heads kv_heads head_dim value_dim sliding_window index_topk", c_int64),
        ("scale key_scale value_scale", c_double),
        ("blocks block_size", c_int64),
        ("keys values", Pages),
        ("step", c_void_p),
        ("soft_cap", c_double),
    )


class RotateAndCache(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("layer", Layer),
        ("tokens", c_int64),
        ("q k v", Rows),
        ("angles", c_void_p),
        ("angle_rows angle_width rope_start", c_int64),
    )


class Attend(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("layer", Layer),
        ("tokens", c_int64),
        ("q out", Rows),
        ("sinks", c_void_p),
        ("selected", Rows),
    )


class Select(Structure):
    __slots__ = ()
    _fields_ = _fields(("layer", Layer), ("tokens", c_int64), ("q weights selected", Rows))


class DeltaNet(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype key_heads value_heads key_dim value_dim conv_width max_drafts", c_int64),
        ("conv_weight decay_rate dt_bias gain", c_void_p),
        ("eps l2_eps", c_double),
        ("slots block_size", c_int64),
        ("states inputs drafts lengths", Rows),
        ("step", c_void_p),
        ("tokens", c_int64),
        ("x out", Rows),
    )


class Lora(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype inputs outputs slots", c_int64),
        ("a b", Rows),
        ("ranks scales", c_void_p),
        ("tokens", c_int64),
        ("token_slots", c_void_p),
        ("x out", Rows),
    )


class SigmoidGate(Structure):
    __slots__ = ()
    _fields_ = _fields(("dtype tokens width gates", c_int64), ("x gate", Rows))


class MultiAxisRope(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype tokens heads kv_heads head_dim", c_int64),
        ("q k positions", Rows),
        ("angles axes", c_void_p),
        ("angle_rows angle_width", c_int64),
    )


class LogSoftmax(Structure):
    __slots__ = ()
    _fields_ = _fields(("rows width", c_int64), ("logits out", Rows))


class Sample(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("rows width top_p_of_whole", c_int64),
        ("logits kept", Rows),
        ("temperature top_p min_p top_k seeds positions tokens", c_void_p),
    )


class Copy(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype tokens heads width adds", c_int64), ("x out", Rows), ("x_step out_step", c_int64)
    )


class ScaleByPosition(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("dtype tokens width positions", c_int64), ("x scales", Rows), ("step", c_void_p)
    )


class Ranks(Structure):
    """As a call of its own, it joins them."""

    __slots__ = ()
    _fields_ = _fields(
        ("rank size file bytes_each", c_int64), ("memory", c_void_p), ("timeout", c_double)
    )


class AllReduce(Structure):
    __slots__ = ()
    _fields_ = _fields(("ranks", Ranks), ("dtype count", c_int64), ("x", c_void_p))


class AllGather(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("ranks", Ranks), ("rows row_bytes out_row_bytes", c_int64), ("x", c_void_p), ("out", Rows)
    )


class NormPart(Structure):
    __slots__ = ()
    _fields_ = _fields(("width", c_int64), ("weight", c_void_p), ("x", Rows))


class NormAcrossRanks(Structure):
    __slots__ = ()
    _fields_ = _fields(
        ("ranks", Ranks), ("dtype tokens", c_int64), ("eps", c_double), ("q k", NormPart)
    )


class IdSet(Structure):
    __slots__ = ()
    _fields_ = _fields(("words", c_uint64 * (MAX_IDS // 64)))


class PinThreads(Structure):
    __slots__ = ()
    _fields_ = _fields(("threads", c_int64), ("cpus", c_void_p))


class PlaceMemory(Structure):
    __slots__ = ()
    _fields_ = _fields(("memory", c_void_p), ("bytes interleaves", c_int64), ("nodes", IdSet))


class Call(Structure):
    __slots__ = ()
    _fields_ = _fields(("op", c_int64), ("arguments", c_void_p))


_ORDER = (
    Pack,
    Embed,
    Linear,
    HeadLinear,
    Norm,
    Route,
    Experts,
    RotateAndCache,
    Attend,
    Select,
    LogSoftmax,
    Sample,
    Copy,
    ScaleByPosition,
    Ranks,
    AllReduce,
    AllGather,
    NormAcrossRanks,
    PinThreads,
    PlaceMemory,
    DeltaNet,
    SigmoidGate,
    MultiAxisRope,
    Lora,
)
OPS: dict[type, int] = {arguments: op for op, arguments in enumerate(_ORDER)}


def check_sizes(native: Any) -> None:
    """A library that was built from other sources would misread every call."""
    size_of = getattr(native, "atom_size_of", lambda op: 0)
    for op, structure in enumerate((*_ORDER, Step)):
        if size_of(c_int64(op)) != sizeof(structure):
            raise AtomError(
                f"the native kernels are from another version: {structure.__name__} differs",
                "install the plugin again",
            )


def supported(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise Unsupported(f"the cpu back end has no kernels for {dtype}")
    return dtype


def pointer(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The address of a tensor that has this dtype and shape, and a dense last dimension."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} on the CPU, not {found}")
    if tensor.stride(-1) != 1 and shape[-1] > 1 and tensor.numel():
        raise ValueError(f"the last dimension of {name} must be dense")
    return tensor.data_ptr()


def dense(name: str, tensor: Tensor) -> int:
    """The address of a tensor that is read as one run of elements."""
    if not (tensor.is_contiguous() and tensor.is_cpu):
        raise ValueError(f"{name} must be contiguous, and on the CPU")
    return tensor.data_ptr()


def id_set(ids: Iterable[int]) -> IdSet:
    bits = sum(1 << each for each in set(ids))
    return IdSet.from_buffer_copy(bits.to_bytes(sizeof(IdSet), "little"))


def rows(name: str, tensor: Tensor | None, dtype: torch.dtype, count: int, width: int) -> Rows:
    if tensor is None:
        return Rows()
    return Rows(pointer(name, tensor, dtype, count, width), tensor.stride(0) * dtype.itemsize)


def indices(name: str, tensor: Tensor, *shape: int) -> Indices:
    wide = tensor.dtype != torch.int32
    return Indices(pointer(name, tensor, torch.int64 if wide else torch.int32, *shape), wide)


def pages(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Pages:
    address = pointer(name, tensor, dtype, *shape)
    return Pages(address, *(stride * dtype.itemsize for stride in tensor.stride()[:3]))
