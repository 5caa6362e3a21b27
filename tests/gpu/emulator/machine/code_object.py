"""Reads a kernel from an AMD code object, which is an ELF file."""

import struct
from dataclasses import dataclass

import msgspec

from tests.gpu.emulator.machine.checkout import elf

_METADATA_NOTE = 32
_SYMBOL = struct.Struct("<IBBHQQ")
_DESCRIPTOR = struct.Struct("<II8xq28xIHH4x")


@dataclass(frozen=True)
class Descriptor:
    """What the hardware reads to start a kernel."""

    lds_bytes: int
    scratch_bytes: int
    entry: int
    resources: int  # COMPUTE_PGM_RSRC2
    properties: int
    preload: int


class CodeObject:
    def __init__(self, binary):
        self.image, sections, _ = elf.elf_loader(binary)
        self._sections = {section.name: section.content for section in sections}

    def descriptor(self, name):
        address = self._symbol(f"{name}.kd")
        lds, scratch, entry, *rest = _DESCRIPTOR.unpack_from(self.image, address)
        return Descriptor(lds, scratch, address + entry, *rest)

    def metadata(self, name):
        notes, at = self._sections[".note"], 0
        while True:
            name_size, size, kind = struct.unpack_from("<III", notes, at)
            at += 12 + _in_whole_words(name_size)
            if kind == _METADATA_NOTE:
                kernels = msgspec.msgpack.decode(notes[at : at + size])["amdhsa.kernels"]
                return next(kernel for kernel in kernels if kernel[".name"] == name)
            at += _in_whole_words(size)

    def _symbol(self, name):
        names = self._sections[".dynstr"]
        for start, _, _, _, address, _ in _SYMBOL.iter_unpack(self._sections[".dynsym"]):
            if names.startswith(f"{name}\0".encode(), start):
                return address
        raise KeyError(f"the code object has no {name}")


def _in_whole_words(size):
    return -(-size // 4) * 4
