"""Builds the native kernels: a plain C library that needs neither torch nor Python's headers."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/atom_plugin/kernels/cpu/csrc")
FLAGS = (SOURCES / "compile_flags.txt").read_text().split()

setup(
    ext_modules=[
        Extension(
            "atom_plugin.kernels.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*FLAGS, "-g0"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
