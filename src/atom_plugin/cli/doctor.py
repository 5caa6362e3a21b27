"""Say whether a machine can serve, and a given model and flags, without downloading weights."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from atom_plugin.errors import AtomError
from atom_plugin.hosts.cards import CARDS

if TYPE_CHECKING:
    from atom_plugin.cli.diagnosis import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [MODEL] [--json] [--gpu CARD] [-- SERVE-FLAGS]"
    parser.epilog = (
        "With --gpu or --, it is a dry run: the installed host resolves SERVE-FLAGS, and the model"
        " is built with no weights. It needs only the model's config.json."
    )
    parser.add_argument("model", nargs="?", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.add_argument(
        "--gpu", type=str.lower, choices=CARDS, help="Answer for these cards, not for this machine."
    )


def split_off_serve_flags(words: list[str]) -> tuple[list[str], list[str] | None]:
    """What follows `--` is the host's, unless it is the model."""
    if "--" not in words:
        return words, None
    own, rest = words[: words.index("--")], words[words.index("--") + 1 :]
    return (words, None) if rest and not rest[0].startswith("-") else (own, rest)


def run(arguments: argparse.Namespace) -> int:
    from atom_plugin.cli.diagnosis import Report, examine_machine  # here, so that --help is quick

    card, flags = CARDS.get(arguments.gpu), arguments.serve_flags
    if arguments.model is None and (card or flags):
        raise AtomError(
            "a dry run needs a model", "name it first: doctor MODEL --gpu CARD -- FLAGS"
        )
    report = Report()
    examine_machine(report, card)
    if arguments.model is not None and "backend" in report.facts:
        if card is None and flags is None:
            from atom_plugin.cli.model_diagnosis import examine_model

            examine_model(report, arguments.model)
        elif report.ok:  # or the host is missing, or would not load us
            from atom_plugin.cli.dry_run import DryRun

            with DryRun(next(iter(report.facts["hosts"])), card) as dry_run:
                dry_run.examine(report, arguments.model, flags or [])
    print(_as_json(report) if arguments.json else _as_text(report))
    return 0 if report.ok else 1


def _as_json(report: "Report") -> str:
    findings = [dataclasses.asdict(finding) for finding in report.findings]
    return json.dumps({"ok": report.ok, **report.facts, "findings": findings}, indent=2)


def _as_text(report: "Report") -> str:
    lines = []
    for section, facts in report.facts.items():
        lines += [_label(section)] if facts or section == "hosts" else []
        width = max([20, *map(len, facts)])
        for name, value in facts.items():
            for line in value if isinstance(value, list) else [value]:
                lines.append(f"  {_label(name):<{width}} {line}")
    for finding in report.findings:
        lines.append(f"\n{finding.level}: {finding.cause}\n  fix: {finding.fix}")
    return "\n".join([*lines, "\nReady to serve." if report.ok else "\nServing would fail."])


def _label(key: str) -> str:
    return key if key.startswith("-") else key.replace("_", " ").replace("gib", "GiB")
