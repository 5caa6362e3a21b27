"""Decodes loads, stores and atomics for csrc/memory.c."""

import re

from tests.gpu.emulator.machine.instruction import NotEmulated
from tests.gpu.emulator.machine.native import lib

_ACCESS = re.compile(
    r"(?:S|DS|BUFFER|GLOBAL|FLAT|SCRATCH)_(?P<verb>LOAD|READ|STORE|WRITE)"
    r"(?P<twice>2|_2ADDR)?(?P<far>ST64|_STRIDE64)?(?P<to_lds>_LDS)?_(?P<type>[A-Z0-9]+)"
    r"(?:_TR_B(?P<transposed>4|8|16))?"
)
_ADDITION = re.compile(r"(?:DS|BUFFER_ATOMIC|GLOBAL_ATOMIC)(?:_PK)?_ADD(?:_RTN)?(?:_(\w+))?")
_CDNA_TYPES = {"BYTE": "B8", "UBYTE": "U8", "SBYTE": "I8", "SHORT": "B16", "USHORT": "U16"}
_CDNA_TYPES |= {"SSHORT": "I16", "DWORD": "B32"}
_CDNA_TYPES |= {f"DWORDX{count}": f"B{32 * count}" for count in (2, 3, 4, 8, 16)}


def step(instruction):
    where, name = _address(instruction), re.sub("_D16(_HI)?", "", instruction.name)
    if addition := _ADDITION.fullmatch(name):
        return where | _addition(instruction, addition[1] or "U32")
    if name == "GLOBAL_ATOMIC_CMPSWAP_X2" and instruction["sc0"]:  # which returns the old value
        operands = {"sources": _data(instruction), "target": _target(instruction)}
        return where | operands | {"run": lib.compare_and_swap}
    access = _ACCESS.fullmatch(name)
    element = access and re.fullmatch(r"([BUI])(\d+)", _CDNA_TYPES.get(*[access["type"]] * 2))
    if not element:
        raise NotEmulated(instruction)
    size = int(element[2]) // 8
    fields = where | {"parts": 1, "bytes": size, "is_signed": element[1] == "I"}
    if "_D16" in instruction.name:
        fields["half"] = lib.HIGH_HALF if "_D16_HI" in instruction.name else lib.LOW_HALF
    if access["twice"]:
        stride = size * 64 if access["far"] else size
        fields |= {"parts": 2, "offsets": [instruction[f"offset{i}"] * stride for i in (0, 1)]}
    if instruction.has("sdata"):
        return fields | {"run": lib.scalar_load, "target": instruction["sdata"]}
    if access["verb"] in ("STORE", "WRITE"):
        return fields | {"run": lib.store, "sources": _data(instruction)}
    if access["to_lds"] or instruction.get("lds"):
        return fields | {"run": lib.load_to_lds}
    fields |= {"run": lib.load, "target": _target(instruction)}
    if access["transposed"]:
        fields |= {"run": lib.load_transposed, "immediate": int(access["transposed"])}
    return fields


def _addition(instruction, number):
    if number not in ("U32", "F32", "F16", "BF16"):
        raise NotEmulated(instruction)
    returns = "_RTN" in instruction.name or instruction.get("sc0") or instruction.get("th") & 1
    return {
        "run": lib.atomic_add,
        "numbers": [getattr(lib, number)],
        "sources": _data(instruction),
        "target": _target(instruction) if returns else lib.ABSENT,
    }


def _registers(instruction, *names):
    return [instruction.vector(n, instruction.get("acc")) for n in names if instruction.has(n)]


def _data(instruction):
    return _registers(instruction, "data0", "data1", "data", "vdata", "vsrc")


def _target(instruction):
    return _registers(instruction, "vdst", "vdata")[0]


def _address(instruction):
    instruction.refuse("idxen", "gds", "tfe")
    space = instruction.name.partition("_")[0]
    if space == "S":
        return _scalar_address(instruction)
    address = instruction.vector("vaddr" if instruction.has("vaddr") else "addr")
    if space == "DS":
        offset = instruction["offset1"] << 8 | instruction["offset0"]
        return {"space": lib.LDS, "address": address, "offsets": [offset]}
    offset = "ioffset" if instruction.is_rdna else "offset"
    if space == "BUFFER":
        return {
            "space": lib.BUFFER,
            "base": instruction["rsrc"] if instruction.is_rdna else 4 * instruction["srsrc"],
            "address": address if instruction["offen"] else lib.ABSENT,
            "scalar_offset": instruction["soffset"],
            "offsets": [instruction[offset]],
        }
    has_base = space != "FLAT" and instruction["saddr"] != (124 if instruction.is_rdna else 127)
    is_unsigned = space == "FLAT" and not instruction.is_rdna
    return {
        "space": lib.SCRATCH if space == "SCRATCH" else lib.GLOBAL,
        "base": instruction["saddr"] if has_base else lib.ABSENT,
        "address": address if space != "SCRATCH" or instruction["sve"] else lib.ABSENT,
        "offsets": [instruction[offset] if is_unsigned else instruction.signed(offset)],
    }


def _scalar_address(instruction):
    if instruction.is_rdna:
        register, offset = instruction["soffset"], instruction.signed("ioffset")
    elif instruction["imm"]:
        register = instruction["soffset"] if instruction["soffset_en"] else lib.ABSENT
        offset = instruction.signed("offset")
    else:
        register, offset = instruction["soffset" if instruction["soffset_en"] else "offset"], 0
    return {"base": 2 * instruction["sbase"], "scalar_offset": register, "offsets": [offset]}
