"""An instruction's name and fields, from tinygrad's tables of AMD's encodings."""

import functools
from typing import NamedTuple

from tests.gpu.emulator.machine.checkout import emu, encodings
from tests.gpu.emulator.machine.native import lib

LONGEST = 16  # bytes
LITERAL = 255  # the operand that stands for the word after the instruction
_RDNA_BUFFER = 0b110001
_LOAD_SCALES = 0xD3AC  # starts a scaled matrix product, CDNA's only instruction of over 8 bytes


_DPP8, _DPP16 = (233, 234), 250  # as a first source, these say that a word of lanes follows


class _Field(NamedTuple):
    lo: int
    mask: int


# RDNA's VOP3 can have that word too, which tinygrad's tables leave out.
_THIRD_WORD = {
    "vsrc0": _Field(64, 0xFF),
    "dpp": _Field(72, 0x1FF),
    "fi": _Field(82, 1),
    "bc": _Field(83, 1),
    "bank_mask": _Field(88, 0xF),
    "row_mask": _Field(92, 0xF),
}


class NotEmulated(Exception):
    pass


class Instruction:
    def __init__(self, arch, code):
        self.arch, self.is_rdna = arch, arch == "gfx1201"
        if not self.is_rdna and int.from_bytes(code[2:4], "little") != _LOAD_SCALES:
            code = code[:8]  # or tinygrad takes whatever precedes a product for its scales
        if self.is_rdna and code[3] >> 2 == _RDNA_BUFFER:  # which tinygrad's decoder leaves out
            self.decoded = emu.ir4.VBUFFER.from_bytes(code)
        else:
            self.decoded = encodings.decode_inst(code, "rdna4" if self.is_rdna else "cdna")
        self.encoding, self.size = type(self.decoded), self.decoded.size()
        self.name = emu._op_name(self.decoded).removesuffix("_E32").removesuffix("_E64")
        self.bits = int.from_bytes(code[: self.size], "little")
        self._fields = _fields_of(self.encoding)
        if self.is_rdna and self.get("src0") in _DPP8:
            raise NotEmulated(self)
        if self.is_rdna and self.get("src0") == _DPP16 and not self.has("dpp"):
            self._fields, self.size = self._fields | _THIRD_WORD, 12
            self.bits = int.from_bytes(code[: self.size], "little")

    def __repr__(self):
        return f"{self.name} ({self.encoding.__name__} {self.bits:#x})"

    def has(self, name):
        return name in self._fields

    def __getitem__(self, name):
        field = self._fields[name]
        return self.bits >> field.lo & field.mask

    def get(self, name):
        """0 where the encoding has no such field."""
        return self[name] if self.has(name) else 0

    def signed(self, name):
        top = (self._fields[name].mask + 1) // 2
        return (self[name] ^ top) - top

    def vector(self, name, accumulator=False):
        """The operand that a field of 8 bits names."""
        return self[name] + (lib.ACCUMULATOR if accumulator else lib.VECTOR)

    def bits_with(self, **values):
        bits = self.bits
        for name, value in values.items():
            field = self._fields[name]
            bits = bits & ~(field.mask << field.lo) | value << field.lo
        return bits

    def refuse(self, *names):
        if used := [name for name in names if self.get(name)]:
            raise NotEmulated(f"{self} with {', '.join(used)}")


@functools.cache
def _fields_of(encoding):
    return dict(encoding._fields)


def words(bits):
    return [bits >> shift & 0xFFFFFFFF for shift in range(0, 8 * LONGEST, 32)]
