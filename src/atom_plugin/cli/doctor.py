"""Say whether this machine can serve, and a given model, without downloading its weights."""

import argparse
import dataclasses
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")


def run(arguments: argparse.Namespace) -> int:
    from atom_plugin.cli.diagnosis import Report, examine_machine  # here, so that --help is quick

    report = Report()
    examine_machine(report)
    if arguments.model is not None and "backend" in report.facts:
        from atom_plugin.cli.model_diagnosis import examine_model

        examine_model(report, arguments.model)
    if arguments.json:
        findings = [dataclasses.asdict(finding) for finding in report.findings]
        print(json.dumps({"ok": report.ok, **report.facts, "findings": findings}, indent=2))
    else:
        for section, facts in report.facts.items():
            print(section)
            for name, value in facts.items():
                for line in value if isinstance(value, list) else [value]:
                    print(f"  {name.replace('_', ' ').replace('gib', 'GiB'):<20} {line}")
        for finding in report.findings:
            print(f"\n{finding.level}: {finding.cause}\n  fix: {finding.fix}")
        print("\nReady to serve." if report.ok else "\nServing would fail.")
    return 0 if report.ok else 1
