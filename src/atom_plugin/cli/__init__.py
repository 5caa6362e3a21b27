"""The `atom-plugin` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib.metadata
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
    arguments = parser.parse_args(argv)
    try:
        return _SUBCOMMANDS[arguments.subcommand].run(arguments)
    except AtomError as error:
        parser.exit(2, f"{error}\n")
