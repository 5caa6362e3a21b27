"""AITER's functions that lay weights out for its kernels."""

from atom_plugin.kernels.aiter.calls import Call

WEIGHT = Call("aiter.ops.shuffle", "shuffle_weight", "x layout")
SCALES = Call("aiter.utility.fp4_utils", "e8m0_shuffle", "scale")
