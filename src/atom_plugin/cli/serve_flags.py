"""Cuts a host's command line into its flags, and asks the host's parser what each one sets."""

import contextlib
import difflib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from atom_plugin.hosts.flags import spelt

Parse = Callable[[Sequence[str]], Mapping[str, Any]]


@dataclass(frozen=True)
class Flag:
    name: str  # as it was typed
    words: tuple[str, ...]
    fields: tuple[str, ...] = ()  # of the host's arguments, that it changes
    fault: str | None = None  # why the host's parser rejects it

    def is_named_in(self, text: str) -> bool:
        """Under any of its spellings."""
        named = set(re.findall(r"--[\w-]+", text))
        return not named.isdisjoint([self.name, *map(spelt, self.fields)])


def split(words: Sequence[str]) -> dict[str, list[str]]:
    """By name. `--a.b 1 --a.c=2` is one flag, and so is one that is given twice."""
    flags: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if not name or re.match(r"--?[A-Za-z]", word):
            name = re.split(r"[.=]", word)[0]
        flags.setdefault(name, []).append(word)
    return flags


def read(words: Sequence[str], parse: Parse) -> list[Flag]:
    defaults = parse([])
    return [_read_one(name, tuple(own), parse, defaults) for name, own in split(words).items()]


def _read_one(name: str, words: tuple[str, ...], parse: Parse, defaults: Mapping[str, Any]) -> Flag:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            parsed = parse(words)
    except SystemExit:
        fault = printed.getvalue().rpartition("error: ")[2] or "it prints something, and exits"
        if fault.startswith(f"unrecognized arguments: {name}"):  # The hosts do rename flags.
            close = difflib.get_close_matches(name, list(map(spelt, defaults)), n=1, cutoff=0.8)
            fault = "it has no such flag" + "".join(f". Did you mean {each}?" for each in close)
        return Flag(name, words, fault=" ".join(fault.split()))
    except Exception as error:  # A flag's type may raise anything.
        return Flag(name, words, fault=" ".join(f"{type(error).__name__}: {error}".split()))
    return Flag(name, words, tuple(each for each in parsed if parsed[each] != defaults.get(each)))
