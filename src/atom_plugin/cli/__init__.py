"""The `atom-plugin` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from atom_plugin.cli import check_kernels, doctor
from atom_plugin.errors import AtomError

_SUBCOMMANDS = {"doctor": doctor, "check-kernels": check_kernels}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="atom-plugin")
    version = importlib.metadata.version("atom-plugin")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        summary = module.__doc__
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    words = list(sys.argv[1:] if argv is None else argv)
    own, serve_flags = (
        doctor.split_off_serve_flags(words) if words[:1] == ["doctor"] else (words, None)
    )
    arguments = parser.parse_args(own, argparse.Namespace(serve_flags=serve_flags))
    try:
        return _SUBCOMMANDS[arguments.subcommand].run(arguments)
    except AtomError as error:
        parser.exit(2, f"{error}\n")
