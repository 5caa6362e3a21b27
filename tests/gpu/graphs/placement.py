"""Keeps a card's tensors in the CPU's memory, and tells them from the host's as torch would."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils import _device as default_device
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.graphs import recorder
from tests.gpu.graphs.memory import tensors_in

Tensor = torch.Tensor
CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
_QUESTIONS = {
    Tensor.device.__get__: CARD,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: CARD.index,
}
_NEED_THE_HOST = {Tensor.numpy, Tensor.__array__, Tensor.pin_memory}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_COPIES = {Tensor.copy_, torch._foreach_copy_}

_card_memory = WeakIdKeyDictionary()


def on_card(tensor):
    return tensor.untyped_storage() in _card_memory


@contextlib.contextmanager
def enforced():
    """Inside it, this thread can put tensors on `CARD`, and an op on two devices fails."""
    with (
        mock.patch.object(InterpretedFunction, "run", _as_one_op(InterpretedFunction.run)),
        mock.patch.object(recorder, "launch", _as_one_op(recorder.launch)),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        _Placement(),
    ):
        yield


def _as_one_op(function):
    """For a kernel. Its tensors are checked and placed, and what stands in for it is not."""
    return wrap_torch_function(lambda *args, **_: args)(function)


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _QUESTIONS and on_card(args[0]):
            return _QUESTIONS[function]
        if function in _NEED_THE_HOST and on_card(args[0]):
            raise TypeError(f"{function.__name__} takes no tensor that is on {CARD}")
        if function is Tensor.pin_memory:
            return args[0]
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is Tensor.to:
            return _to(*args, **kwargs)
        if function in (Tensor.cuda, Tensor.cpu):
            return _to(args[0], CARD if function is Tensor.cuda else HOST)
        inputs = tensors_in((args, kwargs))
        _require_one_device(function, args, inputs)
        device = kwargs.get("device")
        if device is None and function in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if device is None:
            return _placed(function(*args, **kwargs), inputs, any(map(on_card, inputs)))
        if _is_card(device):
            kwargs["device"] = HOST
        result = function(*args, **kwargs)
        if function is torch.as_tensor:  # which may give its argument back
            return _to(result, device)
        return _placed(result, inputs, _is_card(device))


def _is_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _placed(result, inputs, is_on_card):
    """A view, or an argument that is given back, stays where it is."""
    for tensor in tensors_in(result) if is_on_card else ():
        storage = tensor.untyped_storage()
        if not any(storage is each.untyped_storage() for each in inputs):
            _card_memory[storage] = True
    return result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = CARD if on_card(args[0]) else args[0].device, args[0].dtype
    if args and isinstance(args[0], int):
        args = CARD, *args[1:]
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    to_card = on_card(tensor) if device is None else _is_card(device)
    copy = copy or to_card != on_card(tensor)
    moved = tensor.to(HOST if to_card else device, dtype, copy=copy, memory_format=memory_format)
    return _placed(moved, [tensor], to_card)


def _require_one_device(function, args, inputs):
    """Copies may cross, and so may a host's scalars, and its indices into a card's tensor."""
    if function in _COPIES:
        return
    if function in _INDEXING:
        indices = [each for each in tensors_in(args[1]) if each.ndim]
        mixed = not on_card(args[0]) and any(map(on_card, indices))
    else:
        mixed = any(map(on_card, inputs)) and any(x.ndim and not on_card(x) for x in inputs)
    if mixed:
        found = [f"{x.dtype}{list(x.shape)} on {CARD if on_card(x) else HOST}" for x in inputs]
        raise RuntimeError(f"{function.__name__} was given two devices: {', '.join(found)}")
