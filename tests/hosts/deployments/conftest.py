import contextlib
import functools
import json
import shlex
from pathlib import Path

import pytest
import yaml

from atom_plugin.cli.diagnosis import Report
from atom_plugin.cli.dry_run import DryRun
from atom_plugin.hosts.cards import CARDS
from tests.conftest import HOST
from tests.e2e.server import LOOPBACK

MODELS = yaml.safe_load(Path(__file__).with_name("models.yaml").read_text())["models"]
RANKS = {"vllm": "--tensor-parallel-size", "sglang": "--tp-size"}[HOST]


def errors(report):
    return [each.cause for each in report.findings if each.level == "error"]


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """Holds nothing but that model's config.json."""

    def written(model, **changes):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(MODELS[model]["config"] | changes))
        return folder

    return written


@pytest.fixture(scope="package")
def dry_run():
    """The host is imported once for each card. None is this machine."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def on(card):
            return stack.enter_context(DryRun(HOST, CARDS[card] if card else None))

        def examine(folder, card, flags=""):
            report = Report()
            with pytest.MonkeyPatch.context() as patch:  # for the host's process, when it starts
                for name, value in (LOOPBACK | {"HF_HUB_OFFLINE": "1"}).items():
                    patch.setenv(name, value)
                on(card).examine(report, str(folder), shlex.split(flags))
            return report

        yield examine
