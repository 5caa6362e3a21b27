"""Makes Triton compile each launch for an AMD GPU, and run the binary in the emulator."""

import functools
import struct

import torch
import triton

from tests.gpu import ahead_of_time
from tests.gpu.emulator.machine.kernel import Kernel

# The functions that have executed in this process.
executed = set()


def install(arch):
    ahead_of_time.compile_for(arch)
    compile_only = functools.partialmethod(triton.JITFunction.run, warmup=True)
    triton.JITFunction.compile_only = compile_only

    def run(self, *args, grid, warmup, **kwargs):
        compiled = self.compile_only(*args, grid=grid, **kwargs)
        named = {each.name: each.default for each in self.params}
        named |= dict(zip(self.arg_names, args, strict=False)) | kwargs
        grid = [*(grid(named) if callable(grid) else grid), 1, 1][:3]
        if all(grid) and not warmup:
            _launch(compiled, grid, named)
            executed.add(self)
        return compiled

    triton.JITFunction.run = run


@functools.cache
def _loaded(compiled):
    return Kernel(compiled.metadata.target.arch, compiled.asm["hsaco"], compiled.name)


def _launch(compiled, grid, named):
    kernel, signature = _loaded(compiled), compiled.src.signature
    passed = list(_flattened(tuple(signature.values()), [named[name] for name in signature]))
    tensors = [value for _, value in passed if isinstance(value, torch.Tensor)]
    workgroup = [compiled.metadata.num_warps * compiled.metadata.target.warp_size, 1, 1]
    hidden = {f"hidden_block_count_{axis}": n for axis, n in zip("xyz", grid, strict=True)}
    hidden |= {f"hidden_group_size_{axis}": n for axis, n in zip("xyz", workgroup, strict=True)}
    arguments = bytearray(kernel.metadata[".kernarg_segment_size"])
    for slot in kernel.metadata[".args"]:
        start, size = slot[".offset"], slot[".size"]
        # Triton's own scratch pointers follow the kernel's arguments. Ours use none.
        kind, value = passed.pop(0) if passed else ("", hidden.get(slot[".value_kind"], 0))
        arguments[start : start + size] = _packed(kind, value, size)
    kernel.launch(grid, workgroup, arguments, tensors, compiled.metadata.shared)


def _flattened(kind, value):
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _flattened(*each)
    elif kind != "constexpr":
        yield kind, value


def _packed(kind, value, size):
    if kind == "fp32":
        return struct.pack("<f", value)
    number = value.data_ptr() if kind.startswith("*") else value
    return number.to_bytes(size, "little", signed=number < 0)
