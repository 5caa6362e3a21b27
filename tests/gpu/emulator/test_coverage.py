"""Runs last, and so needs the whole folder to have run."""

import ast
import importlib
from pathlib import Path

import triton

import atom_plugin
from tests.gpu.emulator import triton_launcher
from tests.gpu.emulator.library.release import IS_CHECKOUT

PACKAGE = Path(atom_plugin.__file__).parent
# They only feed AITER, whose native kernels are for Instinct GPUs, as is all of PyPI's release.
NOT_FOR_RDNA = {"list_slots", "stage_queries", "quantise"}
if not IS_CHECKOUT:
    NOT_FOR_RDNA.add("scrub_unused")


def our_kernels():
    """Those that are launched. The rest are inlined into them."""
    functions = set()
    for path in PACKAGE.rglob("*.py"):
        if "@triton.jit" in path.read_text():
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            members = vars(importlib.import_module(".".join(parts))).values()
            functions |= {each for each in members if isinstance(each, triton.JITFunction)}
    calls = (node for each in functions for node in ast.walk(each.parse()))
    inlined = {ast.unparse(node.func) for node in calls if isinstance(node, ast.Call)}
    return {each for each in functions if each.__name__ not in inlined}


def test_every_kernel_of_ours_has_executed(gpu):
    kernels = our_kernels()
    missed = {each.__name__ for each in kernels - triton_launcher.executed}
    assert kernels and missed == (NOT_FOR_RDNA if gpu.arch == "gfx1201" else set())
