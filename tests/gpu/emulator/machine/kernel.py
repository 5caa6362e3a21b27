"""Launches a kernel. The addresses of CPU tensors serve as device pointers."""

import collections
import itertools
import math
import struct

from tests.gpu.ahead_of_time import ARCHITECTURES
from tests.gpu.emulator.machine.code_object import CodeObject
from tests.gpu.emulator.machine.decode import step_of
from tests.gpu.emulator.machine.instruction import LONGEST
from tests.gpu.emulator.machine.native import address_of, ffi, lib

# Wave instructions that each kernel has executed in this process, by its name.
executed = collections.Counter()

# In the order of their bits in the descriptor: what user registers start with, and how many.
_USER_REGISTERS = {"scratch": 4, "packet": 2, "queue": 2, "arguments": 2, "id": 2, "flat": 2}
_dispatch_ids = itertools.count(1)  # by which some kernels tell their own flags from stale ones
_PRELOADING_PROLOGUE = 256  # bytes, which firmware that preloads arguments skips
_LDS_GRANULE = {"gfx942": 512, "gfx950": 1280, "gfx1201": 512}


class Fault(Exception):
    pass


class Kernel:
    def __init__(self, arch, binary, name):
        code = CodeObject(binary)
        self.arch, self.name, self.metadata = arch, name, code.metadata(name)
        self._descriptor = code.descriptor(name)
        self._code = bytes(code.image) + bytes(LONGEST)
        self._image = ffi.new("uint8_t[]", self._code)
        self._steps = ffi.new("struct step *[]", len(self._code) // 4)

    def launch(self, grid, workgroup, arguments, tensors, lds_bytes=0, is_assembly=False):
        """It may touch only the storage of `tensors`, and a wave runs alone up to each barrier.

        AITER's assembly is let off both. It prefetches past its tensors, which here gives NaN, and
        it counts on its waves keeping abreast, so they take turns at each wait.
        """
        lanes, most_lds = ARCHITECTURES[self.arch]
        descriptor, granule = self._descriptor, _LDS_GRANULE[self.arch]
        lds_bytes += descriptor.lds_bytes
        if lds_bytes > most_lds or not 0 < math.prod(workgroup) <= 1024:
            raise Fault(f"{self.name} wants {workgroup} threads and {lds_bytes} bytes of LDS")
        # Scalar loads fetch whole groups of arguments, and so may pass the last.
        arguments = ffi.new("uint8_t[]", bytes(arguments) + bytes(64))
        threads = [count * size for count, size in zip(grid, workgroup, strict=True)]
        packet = ffi.new("uint8_t[]", struct.pack("<4x3H2x3I40x", *workgroup, *threads))
        spans = [(address_of(x), address_of(x) + len(x)) for x in (arguments, packet, self._image)]
        for storage in (tensor.untyped_storage() for tensor in tensors):
            spans.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        spans, errors = ffi.new("struct span[]", spans), []
        decode = ffi.callback(
            "struct step *(uint64_t)",
            lambda at: step_of(self.arch, self._code[at : at + LONGEST]),
            onerror=lambda kind, error, traceback: errors.append(error),
        )
        fields = {
            "image": self._image,
            "image_bytes": len(self._code) - LONGEST,
            "entry": descriptor.entry + (_PRELOADING_PROLOGUE if descriptor.preload else 0),
            "steps": self._steps,
            "decode": decode,
            "lanes": lanes,
            "grid": grid,
            "workgroup": workgroup,
            "is_rdna": self.arch == "gfx1201",
            "interleaves": is_assembly,
            "lds_bytes": -(-lds_bytes // granule) * granule,
            "scratch_bytes": descriptor.scratch_bytes,
            "user_registers": self._user_registers(arguments, packet),
            "user_count": descriptor.resources >> 1 & 31,
            "wants_workgroup_id": [descriptor.resources >> bit & 1 for bit in (7, 8, 9)],
            "spans": spans,
            "span_count": len(spans),
        }
        launch = ffi.new("struct launch *", fields)
        if not lib.run_launch(launch):
            reason = ffi.string(launch.fault).decode()
            raise Fault(f"{self.name} at {launch.fault_at:#x}: {reason}") from next(
                iter(errors), None
            )
        if launch.stray_reads and not is_assembly:
            raise Fault(f"{self.name} at {launch.stray_read_at:#x}: it read outside its tensors")
        executed[self.name] += launch.executed

    def _user_registers(self, arguments, packet):
        given = {"arguments": address_of(arguments), "packet": address_of(packet)}
        given["id"] = next(_dispatch_ids)
        values = b"".join(
            given.get(name, 0).to_bytes(4 * count, "little")
            for bit, (name, count) in enumerate(_USER_REGISTERS.items())
            if self._descriptor.properties >> bit & 1
        )
        first, count = divmod(self._descriptor.preload, 128)
        values += ffi.buffer(arguments)[4 * first : 4 * (first + count)]
        return list(memoryview(values).cast("I"))
