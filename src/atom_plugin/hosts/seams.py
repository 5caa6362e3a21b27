"""Checks that an installed host still has everything that we lean on."""

import dis
import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.log import logger


@dataclass(frozen=True)
class Seam:
    """Something in the host that we override, replace or call, past its extension points."""

    target: str  # "module:name" or "module:Class.name"
    reason: str
    parameters: tuple[str, ...] = ()  # how its signature must begin, `self` aside

    def resolve(self) -> Any:
        module, _, path = self.target.partition(":")
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))

    def replace(self, replacement: Any) -> None:
        module, _, path = self.target.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        setattr(owner, name, replacement)

    def wrap(self, hook: Callable[..., Any]) -> None:
        """Call `hook(original, ...)` in its place."""
        found = self.resolve()
        on_class = inspect.ismethod(found)
        original = found.__func__ if on_class else found

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self.replace(classmethod(wrapped) if on_class else wrapped)

    def fault(self) -> str | None:
        try:
            found = self.resolve()
        except (ImportError, AttributeError) as error:
            return f"is missing ({error})"
        if self.parameters:
            names = tuple(name for name in inspect.signature(found).parameters if name != "self")
            if names[: len(self.parameters)] != self.parameters:
                return f"now takes ({', '.join(names)})"
        return None


class Field(Seam):
    """A field that we write in a host's objects. Were it renamed, the write would be lost."""

    def fault(self) -> str | None:
        owner, _, name = self.target.rpartition(".")
        if missing := Seam(owner, self.reason).fault():
            return missing
        classes = Seam(owner, self.reason).resolve().__mro__
        return None if any(_has_field(each, name) for each in classes) else "is missing"


def fields(owner: str, names: str, reason: str) -> tuple[Seam, ...]:
    """`owner` is "module:Class", and `names` has spaces between them."""
    return tuple(Field(f"{owner}.{name}", reason) for name in names.split())


def _has_field(cls: type, name: str) -> bool:
    """Whether the class declares it, or one of its methods assigns it."""
    if name in vars(cls) or name in inspect.get_annotations(cls):
        return True
    methods = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for method in methods
        if name in method.__code__.co_names
        for step in dis.get_instructions(method)
    )


@dataclass(frozen=True)
class Host:
    package: str
    supported: tuple[str, ...]

    @property
    def version(self) -> str:
        return importlib.metadata.version(self.package).partition("+")[0]

    def check(self, seams: Iterable[Seam]) -> None:
        """Refuse a host in which a seam has moved."""
        for seam in seams:
            if fault := seam.fault():
                raise AtomError(
                    f"cannot run on {self.package} {self.version}: {seam.target} {fault}."
                    f" We need it because {seam.reason}."
                    f" Supported versions: {', '.join(self.supported)}"
                )

    def warn_if_untested(self) -> None:
        if self.version not in self.supported:
            logger.warning(
                "atom: %s %s is untested, though it has every seam that we need."
                " Supported versions: %s",
                self.package,
                self.version,
                ", ".join(self.supported),
            )
