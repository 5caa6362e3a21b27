"""Turns an instruction into a step: which handler runs it, and on what."""

import functools
import re

from tests.gpu.emulator.machine import arithmetic, lanes, memory, numbers
from tests.gpu.emulator.machine.instruction import LITERAL, Instruction, NotEmulated
from tests.gpu.emulator.machine.native import ffi, lib

_SATURATION_BIT = 1 | 23 << 6  # of the MODE register, as s_setreg names it
_FIRST_SOURCE = 1


def _always(handler):
    return lambda instruction: {"run": handler}


def _refused(instruction):
    raise NotEmulated(instruction)


def _set_skipping(instruction):
    sources = [instruction["ssrc0"], instruction["ssrc1"]]
    if LITERAL in sources:
        raise NotEmulated(instruction)
    return {"run": lib.set_skipping, "sources": sources}


def _start_indexing(instruction):
    if instruction["ssrc1"] != _FIRST_SOURCE:
        raise NotEmulated(instruction)
    return {"run": lib.start_indexing, "sources": [instruction["ssrc0"]]}


def _set_mode(instruction):
    if instruction["simm16"] != _SATURATION_BIT:
        raise NotEmulated(instruction)
    return {"run": lib.set_overflow_mode, "immediate": instruction["literal"] & 1}


def _arithmetic(instruction):
    return lanes.dpp(instruction) if instruction.has("dpp") else arithmetic.step(instruction)


# The first that matches the whole name. Memory here has no caches and no latency.
_DECODERS = {
    r"S_WAITCNT": _always(lib.wait_for_memory),
    r"S_(WAIT.*|NOP|SLEEP|SETPRIO|CLAUSE|DELAY_ALU|SENDMSG|BARRIER_SIGNAL|PREFETCH.*)|V_NOP": (
        _always(lib.nothing)
    ),
    r"(BUFFER|GLOBAL|S_.CACHE)_(INV|WB).*": _always(lib.nothing),
    r"S_ENDPGM": _always(lib.end_program),
    r"S_BARRIER(_WAIT)?": _always(lib.barrier),
    r"S_SETVSKIP": _set_skipping,
    r"S_SET_GPR_IDX_ON": _start_indexing,
    r"S_SET_GPR_IDX_OFF": _always(lib.stop_indexing),
    r"S_SETREG_IMM32_B32": _set_mode,
    # tinygrad would pass over these in silence, or get them wrong.
    r"S_(TRAP|CODE_END|SETHALT|.ETREG.*|ROUND_MODE|SET_GPR.*)|[SV]_MOVREL.*": _refused,
    r"DS_SWIZZLE_B32": lanes.swizzle,
    r"DS_B?PERMUTE_B32": lanes.by_address,
    r"V_PERMLANEX?16_B32": lanes.permute_rows,
    r"V_PERMLANE\d+_SWAP_B32": lanes.swap_rows,
    r"(S_LOAD|S_BUFFER|DS|BUFFER|GLOBAL|FLAT|SCRATCH)_.*": memory.step,
    r"V_S?(MFMA|WMMA).*": numbers.product,
    r"V_CVT_(.*(FP8|BF8|FP4|FP6).*|PK_BF16_F32)": numbers.conversion,
    r".*": _arithmetic,
}


@functools.cache
def _decoder(name):
    return next(decoder for names, decoder in _DECODERS.items() if re.fullmatch(names, name))


_steps = {}


def step_of(arch, code):
    """Of the instruction with which `code` starts. Steps live as long as the process."""
    for size in (4, 8, 12, 16):
        if step := _steps.get((arch, code[:size])):
            return step
    instruction = Instruction(arch, code)
    fields = _decoder(instruction.name)(instruction)
    fields |= {"size": instruction.size, "is_vector": not instruction.name.startswith("S_")}
    step = _steps[arch, code[: instruction.size]] = ffi.new("struct step *", fields)
    return step
