"""Makes Triton's interpreter right in bf16. For the tests only.

The interpreter holds bf16 as uint16, does arithmetic on those integers, and truncates when it
narrows. Here every such operation goes through fp32 and rounds to nearest even, as a GPU does.
"""

import functools

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


@functools.cache
def install():
    """Kernels that are defined from now on are interpreted."""
    triton.knobs.propagate_env = False  # servers that other tests start must not inherit it
    triton.knobs.runtime.interpret = True
    # Triton's own helpers (tl.sum, ...) were defined for the compiler if it was imported earlier.
    interpreted = functools.cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *args, **kw: interpreted(self.fn)(*args, **kw)
    for name in ("binary_op", "unary_op", "create_fma", "create_dot"):
        setattr(InterpreterBuilder, name, _through_fp32(getattr(InterpreterBuilder, name)))
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(InterpreterBuilder, name, _casting(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]))
    # AITER's kernels need these two. It assumes strides to be positive that it passes as 0.
    InterpreterBuilder.create_assume = lambda self, condition: None
    tl.tensor.floor = lambda self: tl.floor(self)
    _patch_language_once_a_launch()


def _widen(x):
    if isinstance(x, TensorHandle) and x.dtype.scalar == tl.bfloat16:
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return x


def _narrow(data):
    bits = data.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(data), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _through_fp32(operation):
    def wrapped(self, *args):
        result = operation(self, *map(_widen, args))
        # A dot has the type of its accumulator, which comes last.
        typed = args[2] if operation.__name__ == "create_dot" else args[0]
        narrow = typed.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _narrow(result.data) if narrow else result

    return wrapped


def _casting(cast, cast_fp=InterpreterBuilder.create_fp_to_fp):
    def wrapped(self, source, target, *input_quant):
        wide = _widen(source)
        if target.scalar == tl.bfloat16:
            if source.dtype.scalar.is_fp8():  # also held as integers
                wide = cast_fp(self, source, tl.float32, None)
            return _narrow(wide.data)
        if wide is not source and target.scalar == tl.float32:
            return wide
        return cast(self, wide, target, *input_quant)

    return wrapped


def _patch_language_once_a_launch():
    """The interpreter does it on every call of a helper, which is most of its running time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        if fn.__module__ not in patched:
            patched[fn.__module__] = patch(fn)
        return patched[fn.__module__]

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # masked lanes may hold anything
            return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
