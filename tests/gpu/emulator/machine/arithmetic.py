"""Decodes scalar and vector arithmetic, into a form that tinygrad gets right."""

import struct

from tests.gpu.emulator.machine import translation
from tests.gpu.emulator.machine.instruction import LITERAL, LONGEST, Instruction, NotEmulated, words
from tests.gpu.emulator.machine.native import lib

_FLOAT_CONSTANTS = dict(enumerate([0.5, -0.5, 1, -1, 2, -2, 4, -4, 0.15915494], 240))
_HIGH_WORD = 5  # of SDWA's selections


def step(instruction):
    if "BITOP3" not in instruction.name:  # whose truth table is in that field
        instruction.refuse("omod")
    if "SDWA" in instruction.encoding.__name__:
        return _sub_dword(instruction)
    if translation.lacks_halves(instruction) and instruction["src0"] in _FLOAT_CONSTANTS:
        half = struct.pack("<e", _FLOAT_CONSTANTS[instruction["src0"]])
        bits = instruction.bits_with(src0=LITERAL) | int.from_bytes(half, "little") << 32
        if _source_bits(instruction) == 16:
            return {"run": lib.compute_rewritten, **rewritten(instruction.arch, bits)}
    is_plain = instruction.has("src0") and not instruction.has("vsrc0")
    return {
        "run": lib.compute,
        "compute": translation.function_for(instruction),
        "first_source_bit": instruction.encoding.src0.lo if is_plain else lib.ABSENT,
    }


def rewritten(arch, bits):
    instruction = Instruction(arch, bits.to_bytes(LONGEST, "little"))
    return {"compute": translation.function_for(instruction), "rewritten": words(bits)}


def spare_register(instruction):
    """A vector register that the instruction does not name."""
    fields = "vdst", "vsrc0", "vsrc1", "src1", "src2"
    used = {instruction.get(name) % 256 + i for name in fields for i in (0, 1)}
    return lib.VECTOR + min(set(range(128)) - used)


def _source_bits(instruction):
    return instruction.decoded.canonical_op_bits["s0"]


def _sub_dword(instruction):
    """SDWA. tinygrad ignores its modifiers, and gives it constants of 32 bits."""
    instruction.refuse("clmp")
    is_half = _source_bits(instruction) == 16
    constants = [instruction.get(f"vsrc{i}") for i in (0, 1) if instruction.get(f"s{i}")]
    modified = [i for i in (0, 1) if instruction[f"src{i}_abs"] or instruction[f"src{i}_neg"]]
    if is_half and _FLOAT_CONSTANTS.keys() & constants:
        raise NotEmulated(instruction)
    if not modified:
        return {"run": lib.compute_rewritten, **rewritten(instruction.arch, instruction.bits)}
    if len(modified) > 1 or instruction[f"s{modified[0]}"]:
        raise NotEmulated(instruction)
    source, spare = f"src{modified[0]}", spare_register(instruction)
    sign = 1 << 15 if is_half and instruction[f"{source}_sel"] != _HIGH_WORD else 1 << 31
    plain = {f"v{source}": spare - lib.VECTOR, f"{source}_abs": 0, f"{source}_neg": 0}
    return rewritten(instruction.arch, instruction.bits_with(**plain)) | {
        "run": lib.compute_across_lanes,
        "sources": [instruction.vector(f"v{source}"), spare],
        "from_lane": list(range(64)),
        "enabled_lanes": 2**64 - 1,
        "keep_bits": 0xFFFFFFFF ^ sign if instruction[f"{source}_abs"] else 0xFFFFFFFF,
        "flip_bits": sign if instruction[f"{source}_neg"] else 0,
    }
