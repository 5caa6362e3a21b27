"""What the readers of every quantization_config share: checks of fields, and module patterns."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.weights.formats.scheme import GROUP_UNIT, Scheme

Fields = Mapping[str, Any]
Rules = Iterable[tuple[str, Scheme | None]]  # as in `Format`


class ForeignFormat(AtomError):
    """A format, or an option of one, that our kernels do not read. A host's might."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the quantisation format {name} is not supported")


def require(format_name: str, fields: Fields, **known: Any) -> None:
    """Each field is unset, or has the value given, or one of a tuple of them."""
    for name, allowed in known.items():
        value = fields.get(name)
        if value is not None and value not in (allowed if type(allowed) is tuple else [allowed]):
            raise ForeignFormat(f"{format_name} with {name}={value!r}")


def tile_of(
    format_name: str, strategy: str, group_size: int | None, block: list[int] | None = None
) -> tuple[int | None, int | None]:
    """The rows and the columns that share a scale, None being all."""
    if strategy == "block":
        return block_of(format_name, block or [])
    columns = group_of(format_name, group_size) if strategy == "group" else None
    return None if strategy == "tensor" else 1, columns


def group_of(format_name: str, size: int | None) -> int:
    if type(size) is not int or size <= 0 or size % GROUP_UNIT:
        raise ForeignFormat(f"{format_name} in groups of {size!r}")
    return size


def block_of(format_name: str, sizes: list[int] | None) -> tuple[int | None, int | None]:
    if sizes is None:
        return None, None
    rows, columns = sizes
    if type(rows) is not int or rows <= 0:
        raise ForeignFormat(f"{format_name} in blocks of {sizes}")
    return rows, group_of(format_name, columns)


def module_names(names: Any) -> list[str]:
    if not isinstance(names, list):
        raise TypeError(f"{names!r} is not a list of modules")
    return names


def excluded(names: Any, as_regex: Callable[[str], str]) -> Rules:
    """One pattern for them all, since a large model lists hundreds."""
    if names:
        yield "|".join(f"(?:{as_regex(name)})" for name in module_names(names)), None


def exact_or_regex(name: str) -> str:
    return name[3:] if name.startswith("re:") else f"{re.escape(name)}$"


def glob_or_regex(name: str) -> str:
    return name[3:] if name.startswith("re:") else fnmatch.translate(name)


def excluded_with_children(names: Any) -> Rules:
    """A name may begin after any dot. To search for that dot once for each name takes minutes."""
    for any_name, _ in excluded(names, lambda name: ".*".join(map(re.escape, name.split("*")))):
        yield rf"(.*\.)?(?:{any_name})(\.|$)", None
