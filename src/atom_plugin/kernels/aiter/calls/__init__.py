"""The modules here list every AITER function that we call, and the keywords that we give it.

AITER moves modules and reorders parameters between releases, so each is probed before it is used.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from atom_plugin.kernels.interface import Unsupported

_assumed = False


@dataclass(frozen=True)
class Call:
    module: str
    name: str
    keywords: str

    def find(self) -> Callable[..., Any]:
        """The function, or `Unsupported` with what became of it."""
        if _assumed:
            return self._never_called
        if failure := import_failure(self.module):
            raise Unsupported(failure)
        function = getattr(importlib.import_module(self.module), self.name, None)
        if function is None:
            raise Unsupported(f"{self.module} has no {self.name}")
        required, ours = _parameters(function, self.name), set(self.keywords.split())
        if gone := sorted(ours - set(required)):
            raise Unsupported(f"{self.name} no longer takes {', '.join(gone)}")
        if new := [name for name in required if required[name] and name not in ours]:
            raise Unsupported(f"{self.name} now needs {', '.join(new)}")
        return function

    def _never_called(self, **keywords: Any) -> None:
        raise RuntimeError(f"{self.name} was called in a dry run")


@contextlib.contextmanager
def assuming_all_present() -> Iterator[None]:
    """For a dry run, which builds ops on the meta device of a machine that may have no AITER."""
    global _assumed
    _assumed = True
    try:
        yield
    finally:
        _assumed = False


def is_at_least(release: str) -> bool:
    """For a fix that no signature shows. A build that does not say what it is counts as older."""
    if _assumed:
        return True
    try:
        return Version(importlib.metadata.version("amd-aiter")) >= Version(release)
    except (importlib.metadata.PackageNotFoundError, InvalidVersion):
        return False


@functools.cache
def import_failure(module: str = "aiter") -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # importing AITER runs ROCm's tools and a compiler
        return f"{module} cannot be imported ({type(error).__name__}: {error})"
    return None


def _parameters(function: Callable[..., Any], name: str) -> dict[str, bool]:
    """Whether each is required. A compiled op shows its own only in its torch schema."""
    declared = inspect.signature(function).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    named = {p.name: p.default is p.empty for p in declared if p.kind not in variadic}
    if named or not hasattr(torch.ops.aiter, name):
        return named
    arguments = getattr(torch.ops.aiter, name).default._schema.arguments
    return {argument.name: not argument.has_default_value() for argument in arguments}


def has_native_kernels(arch: str, dtype: torch.dtype) -> bool:
    return arch in ("gfx942", "gfx950") and dtype in (torch.bfloat16, torch.float16)
