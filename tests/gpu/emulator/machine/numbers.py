"""Decodes matrix products and conversions of narrow floats, for csrc/matrix.c and numbers.c."""

import re

from tests.gpu.emulator.machine.instruction import LITERAL, NotEmulated
from tests.gpu.emulator.machine.native import lib

_PRODUCT = re.compile(
    r"V_(?:MFMA|WMMA)(?:_SCALE)?_[FI]32_(16|32)X\1X(\d+)_(F32|F16|BF16|I8|FP8|F8F6F4)(?:_FP8)?"
)
_CONVERSION = re.compile(r"V_CVT(?P<scaled>_SCALEF32)?(?P<pair>_PK)?_(?P<to>\w+)_(?P<of>\w+)")
_CHOSEN_FORMATS = {0: lib.FP8, 1: lib.BF8, 4: lib.FP4}


def _number(instruction, name):
    return lib.FP8_FNUZ if (name, instruction.arch) == ("FP8", "gfx942") else getattr(lib, name)


def product(instruction):
    if not (shape := _PRODUCT.fullmatch(instruction.name)):
        raise NotEmulated(instruction)
    if shape[3] == "F8F6F4":
        numbers = [_CHOSEN_FORMATS[instruction[name]] for name in ("cbsz", "blgp")]
    else:
        instruction.refuse("cbsz", "abid", "blgp", *["neg", "neg_hi"] * instruction.is_rdna)
        numbers = [_number(instruction, shape[3])] * 2
    accumulates = instruction.get("acc_cd")
    in_accumulators = instruction.get("acc") & 1, instruction.get("acc") & 2, accumulates
    sources = [instruction[f"src{i}"] for i in range(3)]
    fields = {
        "run": lib.multiply_matrices,
        "rows": int(shape[1]),
        "depth": int(shape[2]),
        "numbers": numbers,
        "target": instruction.vector("vdst", accumulates),
        "sources": [
            source + lib.ACCUMULATOR - lib.VECTOR if moved and source >= lib.VECTOR else source
            for source, moved in zip(sources, in_accumulators, strict=True)
        ],
        "scales": [lib.ABSENT] * 2,
    }
    if instruction.has("scale_src0"):
        low, high = instruction["opsel"], instruction["opsel_hi"]
        fields["scales"] = [instruction[f"scale_src{i}"] for i in (0, 1)]
        fields["shifts"] = [8 * (low >> i & 1) + 16 * (high >> i & 1) for i in (0, 1)]
    return fields


def conversion(instruction):
    instruction.refuse("neg", "abs", "omod", "clmp", "src0_neg", "src0_abs", "dpp")
    kind = _CONVERSION.fullmatch(instruction.name)
    sources = [instruction.get(f"src{i}") for i in range(3)]
    if LITERAL in sources:
        raise NotEmulated(instruction)
    fields = {"target": instruction.vector("vdst"), "sources": sources}
    choice = instruction.get("opsel")
    if kind["pair"] and kind["of"] == "F32" and kind["to"] in ("BF16", "FP8", "FP4"):
        shifts = {"BF16": 0, "FP8": 16 * (choice >> 3), "FP4": 8 * (choice >> 2)}
        return fields | {
            "run": lib.narrow_pair,
            "numbers": [_number(instruction, kind["to"])],
            "scales": [sources[2] if kind["scaled"] else lib.ABSENT],
            "shifts": [shifts[kind["to"]]],
        }
    if kind["of"] not in ("FP8", "FP4") or not (kind["pair"] or kind["to"] == "F32"):
        raise NotEmulated(instruction)
    if instruction.has("src0_sel"):  # SDWA: a byte, a half or the whole
        sources[0] = instruction["vsrc0"] if instruction["s0"] else instruction.vector("vsrc0")
        shift = [0, 8, 16, 24, 0, 16, 0][instruction["src0_sel"]]
    elif kind["pair"] and kind["of"] == "FP8":
        shift = 16 * (choice & 1)
    elif instruction.is_rdna:
        shift = 16 * (choice & 1) + 8 * (choice >> 1 & 1)
    else:
        shift = 8 * (choice & 3)
    return fields | {
        "run": lib.widen,
        "parts": 2 if kind["pair"] else 1,
        "numbers": [_number(instruction, kind[side]) for side in ("of", "to")],
        "scales": [sources[1] if kind["scaled"] else lib.ABSENT],
        "shifts": [shift],
    }
