"""Stands in for a CUDA or HIP graph, on the CPU.

A capture notes each launch with its grid and arguments: Triton's kernels, torch's ops, and whatever
goes through `launch`. A replay makes those launches again, and runs none of the Python around them.
"""

import contextlib
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.graphs import memory
from tests.gpu.graphs.memory import GraphError, View, tensors_in

aten, Tensor = torch.ops.aten, torch.Tensor
_READS_BACK = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
_READS_BACK |= {Tensor.__bool__, Tensor.__repr__}
_UPLOADS = {torch.tensor, Tensor.new_tensor}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided}
_UNINITIALISED |= {aten.new_empty, aten.new_empty_strided}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SYNCHRONISES = "waits for the device"
_COPIES = "copies Python's data to the device"

_capturing = None  # the graph, unless one of its launches is running


def launch(name, function, /, *args, **kwargs):
    """Calls something that is one launch on a GPU, such as a compiled kernel or a collective."""
    if _capturing is None:
        return function(*args, **kwargs)
    return _capturing.record(name, function, args, kwargs)


@dataclass(frozen=True)
class Launch:
    name: str
    arguments: tuple  # positional and by keyword, with a `View` for each tensor
    allocations: dict  # by the place of the tensor among its results
    function: Callable = field(compare=False)
    caller: str = field(compare=False)

    def __str__(self):
        return f"{self.name} at {self.caller}"

    def replay(self, pool):
        args, kwargs = pytree.tree_map_only(View, lambda view: view.tensor(pool), self.arguments)
        results = tensors_in(self.function(*args, **kwargs))
        for place, allocation in self.allocations.items():
            pool[allocation] = results[place].untyped_storage()


class Graph:
    def __init__(self):
        self.launches = []
        self._memory = memory.CapturedMemory()

    @contextlib.contextmanager
    def capture(self):
        """Results must be written to memory from outside, as they are under both hosts."""
        with (
            _as_capturing(self),
            mock.patch.object(InterpretedFunction, "run", _recording(InterpretedFunction.run)),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
            mock.patch.object(torch.cuda, "synchronize", _refuse_to_synchronise),
            _TensorMethods(),
            _TorchOps(),
        ):
            yield
        with torch._C.DisableTorchFunction():
            self._memory.undo_writes()  # A device runs nothing while it captures.
        if makers := self._memory.makers_of_what_is_kept():
            raise GraphError(f"memory of the graph's pool is kept after the capture: {makers[0]}")

    def replay(self):
        pool = {}
        for each in self.launches:
            with _blaming(each), torch._C.DisableTorchFunction():
                each.replay(pool)

    def require_same_launches(self, other):
        """Captured on another batch of the same size. Whatever differs would have been frozen."""
        for ours, theirs in itertools.zip_longest(self.launches, other.launches):
            if ours != theirs:
                difference = _difference(ours, theirs)
                raise GraphError(f"{ours or theirs} depends on the batch: {difference}")

    def record(self, name, function, args, kwargs):
        """It runs too, since only that tells what it allocates."""
        caller = _caller()
        with _as_capturing(None), _disable_current_modes(), torch._C.DisableTorchFunction():
            arguments = pytree.tree_map_only(Tensor, self._memory.view, (args, kwargs))
            with _blaming(f"{name} at {caller}"):
                result = function(*args, **kwargs)
            allocations = {
                place: self._memory.allocated(tensor, f"{name} at {caller}")
                for place, tensor in enumerate(tensors_in(result))
                if not self._memory.knows(tensor)
            }
        self.launches.append(Launch(name, arguments, allocations, function, caller))
        return result


@contextlib.contextmanager
def _as_capturing(graph):
    global _capturing
    before, _capturing = _capturing, graph
    try:
        yield
    finally:
        _capturing = before


@contextlib.contextmanager
def _blaming(launched):
    try:
        yield
    except (GraphError, InterpreterError) as error:
        raise GraphError(f"{launched}: {error}") from error


def _caller():
    """The nearest line that is not torch's, Triton's or this folder's."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "triton.", "tests.gpu.aiter_bypass", __package__)):
            return f"{Path(frame.f_code.co_filename).name}:{line}"


def _difference(ours, theirs):
    if ours and theirs and ours.name == theirs.name:
        both = (pytree.tree_leaves_with_path(each.arguments) for each in (ours, theirs))
        for (path, one), (_, other) in zip(*both, strict=False):
            if one != other:
                return f"argument {pytree.keystr(path[1:])} is {one}, and then {other}"
    return f"it is {ours}, and then {theirs}"


def _refuse(what, why):
    raise GraphError(f"{what} at {_caller()} {why}, which a graph cannot hold")


def _refuse_to_synchronise(*_):
    _refuse("synchronize", _SYNCHRONISES)


def _recording(run):
    def run_confined(kernel, *args, **kwargs):
        with memory.confined_to(tensors_in((args, kwargs))):
            run(kernel, *args, **kwargs)

    def recording_run(kernel, *args, grid, **kwargs):
        if callable(grid):
            defaults = inspect.signature(kernel.fn).parameters.values()
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            grid = grid({each.name: each.default for each in defaults} | given)
        confined = functools.partial(run_confined, kernel)
        launch(kernel.fn.__name__, confined, *args, grid=tuple(grid), **kwargs)

    return recording_run


class _TensorMethods(TorchFunctionMode):
    """Makes every tensor a device's. On a CPU, most of these would never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _READS_BACK:
            _refuse(function.__name__, _SYNCHRONISES)
        if function in _UPLOADS:
            _refuse(function.__name__, _COPIES)
        if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__):
            return function == Tensor.is_cuda.__get__
        return function(*args, **kwargs or {})


class _TorchOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _capturing is None:
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(_COMPOSITE):  # in inference mode these arrive whole
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if _needs_the_data(op, args, kwargs):
            _refuse(op, _SYNCHRONISES)
        if op is aten.lift_fresh.default:
            if args[0].ndim:
                _refuse("a list", _COPIES)
            args[0].is_python_number = True
            return args[0]
        if any(hasattr(each, "is_python_number") for each in tensors_in((args, kwargs))):
            if op is not aten.fill_.Tensor:  # x[1:] = 0 is a kernel, and x[1] = 0 is a copy
                _refuse(op, _COPIES)
            with torch._C.DisableTorchFunction():
                op, args = aten.fill_.Scalar, (args[0], args[1].item())
        if op.overloadpacket in _UNINITIALISED:
            return launch(str(op), functools.partial(_uninitialised, op), *args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        return launch(str(op), op, *args, **kwargs)


def _needs_the_data(op, args, kwargs):
    """Whether a value or a shape that it gives to Python depends on what a tensor holds."""
    if op.overloadpacket in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if op.overloadpacket is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _uninitialised(op, *args, **kwargs):
    tensor = op(*args, **kwargs)
    memory.scramble(tensor)
    return tensor
