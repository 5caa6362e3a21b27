"""Is the plugin asked for?

Both hosts choose their platform while they are being imported, before they parse a command line.
So this reads `sys.argv` itself, and imports neither a host nor torch.
"""

import argparse
import os
import sys
from typing import Any, Literal

from atom_plugin.settings import choice

Mode = Literal["off", "scheduler", "full"]

_NAME = "atom"
_STEPPED_BACK = "_ATOM_STEPPED_BACK"
_MODES: dict[str, Mode] = {
    "1": "full",
    "true": "full",
    "scheduler": "scheduler",
    "0": "off",
    "false": "off",
}


def mode() -> Mode:
    """How much of the plugin is asked for. Subprocesses inherit the answer."""
    asked = _MODES[choice("ATOM_PLUGIN", tuple(_MODES)) or "0"]
    if asked == "off" and _named_plugin() == _NAME:
        os.environ["ATOM_PLUGIN"] = "1"
        asked = "full"
    return _MODES[os.environ.get(_STEPPED_BACK, "1")] if asked == "full" else asked


def step_back(to: Mode) -> None:
    """Leave this model to the host, here and in every process that is started for it."""
    os.environ[_STEPPED_BACK] = "0" if to == "off" else to


def has_stepped_back() -> bool:
    return _STEPPED_BACK in os.environ


def step_forward() -> None:
    """Undo `step_back`, for a program that goes on to another model."""
    del os.environ[_STEPPED_BACK]


def add_flag(parser: argparse.ArgumentParser) -> None:
    """Teach a host's parser `--plugin`.

    A wrong name is refused here and now, since without a GPU the host would fail for want of a
    platform before it got to parsing.
    """
    named = _named_plugin()
    if named not in (None, _NAME):
        parser.exit(2, f"atom: unknown plugin {named!r}. The only one is: --plugin {_NAME}\n")
    if "--plugin" not in parser._option_string_actions:
        parser.add_argument(
            "--plugin",
            choices=[_NAME],
            action=_RequireActive,
            help="Serve with atom-plugin's models, kernels and scheduler.",
        )


class _RequireActive(argparse.Action):
    """Stops a flag that reached the parser by a route which `mode` cannot see."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, _option: Any = None
    ) -> None:
        if mode() == "off":
            parser.error("--plugin atom came too late to take effect here: set ATOM_PLUGIN=1")
        setattr(namespace, self.dest, values)


def _named_plugin() -> str | None:
    return argument("--plugin", shortest="--pl")


def argument(flag: str, shortest: str) -> str | None:
    """The value of `flag`, from the command line or else from its `--config` file."""
    named = _last_value(flag, shortest)
    config = _last_value("--config", shortest="--config")
    return _value_in_config(config, flag[2:]) if named is None and config else named


def _last_value(flag: str, shortest: str) -> str | None:
    found = None
    for word, following in zip(sys.argv[1:], [*sys.argv[2:], None], strict=False):
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if name.startswith(shortest) and flag.startswith(name):  # argparse takes abbreviations
            found = value if equals else following
    return found


def _value_in_config(path: str, key: str) -> str | None:
    import yaml

    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except (OSError, yaml.YAMLError):
        return None  # The host reports it, or it is another program's file.
    if not isinstance(config, dict):
        return None
    named = config.get(key, config.get(key.replace("-", "_")))
    return None if named is None else str(named)
