"""Decodes the instructions by which a lane reads another, for csrc/lanes.c."""

from tests.gpu.emulator.machine import arithmetic
from tests.gpu.emulator.machine.instruction import NotEmulated, words
from tests.gpu.emulator.machine.native import lib

_ALL = 2**64 - 1


def dpp(instruction):
    instruction.refuse("src1_neg", "src1_abs")
    if "CMP" in instruction.name and instruction["row_mask"] & instruction["bank_mask"] != 15:
        raise NotEmulated(instruction)
    borrowed = arithmetic.spare_register(instruction)
    plain = instruction.bits_with(src0=borrowed) % 2 ** (8 * (instruction.size - 4))
    sign = 1 << instruction.decoded.canonical_op_bits["s0"] - 1
    rows, banks = instruction["row_mask"], instruction["bank_mask"]
    enabled = [n for n in range(64) if rows >> n // 16 & banks >> n % 16 // 4 & 1]
    return arithmetic.rewritten(instruction.arch, plain) | {
        "run": lib.compute_across_lanes,
        "sources": [instruction.vector("vsrc0"), borrowed],
        "from_lane": [_dpp_source(instruction, lane) for lane in range(64)],
        "enabled_lanes": sum(1 << lane for lane in enabled),
        "zero_if_absent": instruction["bc"],
        "immediate": instruction.get("fi"),  # inactive lanes may be read
        "keep_bits": sign - 1 if instruction.get("src0_abs") else 0xFFFFFFFF,
        "flip_bits": sign if instruction.get("src0_neg") else 0,
    }


def _dpp_source(instruction, lane):
    control = instruction["dpp"]
    if control < 0x100:
        return _in_quad(control, lane)
    row, column, count = lane & ~15, lane & 15, control & 15
    by_count = {
        0x100: column + count,  # row_shl
        0x110: column - count,  # row_shr
        0x120: (column - count) % 16,  # row_ror
        0x150: count,  # row_newbcast, row_share
        0x160: column ^ count,  # row_xmask
    }
    if (source := by_count.get(control - count)) is not None:
        return row + source if 0 <= source < 16 else lib.ABSENT
    source = {
        0x130: lane + 1,  # wave_shl
        0x134: (lane + 1) % 64,  # wave_rol
        0x138: lane - 1,  # wave_shr
        0x13C: (lane - 1) % 64,  # wave_ror
        0x140: lane ^ 15,  # row_mirror
        0x141: lane ^ 7,  # row_half_mirror
        0x142: row - 1,  # row_bcast:15
        0x143: 31 if lane >= 32 else lib.ABSENT,  # row_bcast:31
    }[control]
    return source if 0 <= source < 64 else lib.ABSENT


def _in_quad(choices, lane):
    return lane & ~3 | choices >> lane % 4 * 2 & 3


def swizzle(instruction):
    control = instruction["offset1"] << 8 | instruction["offset0"]
    if control >= 0xC000:
        raise NotEmulated(instruction)
    keep, put, flip = (control >> shift & 31 for shift in (0, 5, 10))
    return {
        "run": lib.swizzle,
        "target": instruction.vector("vdst", instruction.get("acc")),
        "sources": [instruction.vector("addr")],
        "from_lane": [
            _in_quad(control, lane) if control >> 15 else lane & 32 | (lane & keep | put) ^ flip
            for lane in range(64)
        ],
    }


def by_address(instruction):
    return {
        "run": lib.gather_lanes if "BPERMUTE" in instruction.name else lib.scatter_lanes,
        "target": instruction.vector("vdst", instruction.get("acc")),
        "sources": [instruction.vector("data0", instruction.get("acc"))],
        "address": instruction.vector("addr"),
        "offsets": [instruction["offset1"] << 8 | instruction["offset0"]],
    }


def permute_rows(instruction):
    return {
        "run": lib.permute_rows,
        "target": instruction.vector("vdst"),
        "sources": [instruction[f"src{i}"] for i in range(3)],
        "rewritten": words(instruction.bits),
        "immediate": 16 if "X16" in instruction.name else 0,
        "enabled_lanes": _ALL if instruction["opsel"] & 1 else 0,  # readable though inactive
    }


def swap_rows(instruction):
    return {
        "run": lib.swap_rows,
        "target": instruction.vector("vdst"),
        "sources": [instruction["src0"]],
        "immediate": 16 if "16" in instruction.name else 32,
    }
