"""Has tinygrad translate AMD's pseudocode for an instruction into C, and compiles that.

One function serves every instruction of a form: those that differ only in their operands.
"""

import collections
import functools
import re
from pathlib import Path

from tests.gpu.emulator.machine import checkout, native
from tests.gpu.emulator.machine.checkout import emu
from tests.gpu.emulator.machine.native import ffi

_FOLDER = native.cached_folder(
    "translation",
    Path(__file__).read_bytes(),
    *(path.read_bytes() for path in sorted(checkout.EMULATOR.glob("*.py"))),
)
# By tinygrad's number for each parameter. It reads instructions from memory that starts at 0.
_PARAMETERS = {0: "scalars", 1: "vectors", 2: "memory", 5: "accumulators"}
_SHORT_ENCODINGS = ("VOP1", "VOP2", "VOPC", "VOP1_LIT", "VOP2_LIT", "VOPC_LIT")
ffi.cdef("void form(uint32_t *, uint32_t *, uint32_t *, uint32_t *);")

# For each family and encoding: {which bits make a form: {those bits: its library}}.
_forms = collections.defaultdict(lambda: collections.defaultdict(dict))


def lacks_halves(instruction):
    """On RDNA, a 16-bit operand above v127 is the high half of a lower register. Not on CDNA."""
    return not instruction.is_rdna and instruction.encoding.__name__ in _SHORT_ENCODINGS


def function_for(instruction):
    kind = f"{'rdna' if instruction.is_rdna else 'cdna'}.{instruction.encoding.__name__}"
    for mask, libraries in _forms[kind].items():
        if path := libraries.get(instruction.bits & mask):
            return _load(path)
    return _load(_remember(_translate(instruction, kind)))


@functools.cache
def _load(path):
    return ffi.dlopen(str(path), ffi.RTLD_NODELETE).form


def _remember(path):
    kind, mask, bits = path.stem.split("-")
    _forms[kind][int(mask, 16)][int(bits, 16)] = path
    return path


@functools.cache
def _renderer():
    renderer = emu.Device["CPU"].renderer
    renderer.compiler.compile_cached = lambda source: b""  # only its source is used
    return renderer


def _translate(instruction, kind):
    decoded, context = instruction.decoded, emu._Ctx(
        instruction.size, 32 if instruction.is_rdna else 64
    )
    if lacks_halves(instruction):
        decoded.canonical_op_bits = {k: max(n, 32) for k, n in decoded.canonical_op_bits.items()}
    handlers = emu._INST_HANDLERS
    handler = next(handlers[each] for each in instruction.encoding.__mro__ if each in handlers)
    sink = handler(decoded, context).replace(arg=emu.KernelInfo(name="translated")).rtag(1)
    with emu.Context(NOOPT=1, CHECK_OOB=0, TUPLE_ORDER=0, EMULATED_DTYPES=""):
        program = emu.to_program(sink, _renderer())
    [source] = (each.arg for each in program.src if each.op is emu.Ops.SOURCE)
    arguments = ", ".join(_PARAMETERS[number] for number in program.arg.globals)
    parameters = ", ".join(f"unsigned *{name}" for name in _PARAMETERS.values())
    source = re.sub(r"^void translated", r"static \g<0>", source, flags=re.MULTILINE)
    source += f"void form({parameters}) {{ translated({arguments}); }}"
    bits, mask, _ = context.canonical_mask(decoded.to_bytes())
    path = _FOLDER / f"{kind}-{mask:x}-{bits:x}.so"
    native.shared_library(path, [*native.CLANG, "-w", "-nostdlib", "-x", "c", "-"], source)
    return path


for _path in _FOLDER.glob("*.so"):
    _remember(_path)
