"""Takes a serve command through the installed host, and gives each of its flags an outcome."""

import contextlib
import dataclasses
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from typing import Any

from atom_plugin.cli import processes
from atom_plugin.cli.attempt import Attempt, HostProcess
from atom_plugin.cli.diagnosis import Finding, Report
from atom_plugin.cli.serve_flags import Flag
from atom_plugin.errors import AtomError
from atom_plugin.hosts.cards import Card
from atom_plugin.kernels.selection import on_gpu


class DryRun(contextlib.ExitStack):
    """Imports the host on first use, and can then examine any number of commands."""

    def __init__(self, host: str, card: Card | None) -> None:
        super().__init__()
        self._process = HostProcess(host, card)
        self._runner: processes.Run | None = None

    def examine(self, report: Report, model: str, words: Sequence[str]) -> None:
        report.facts["model"] = {"name": model, "support": "refused", "ours": False}
        try:
            self._examine(report, model, words)
        except AtomError as error:
            report.refusal(error)
        except BrokenExecutor:
            report.error(
                f"{self._process.host} crashed while it was imported, or read the flags",
                "run the serve command itself, to see its log",
            )

    def _examine(self, report: Report, model: str, words: Sequence[str]) -> None:
        flags: list[Flag] = self._run(self._process.read_flags, model, words)
        outcomes = report.facts["flags"] = {flag.name: "not checked" for flag in flags}
        for flag in flags:
            if flag.fault:
                outcomes[flag.name] = "refused"
                cause = f"{self._process.host} rejects {flag.name}: {flag.fault}"
                report.error(cause, "correct it, or drop it")
        left = [flag for flag in flags if not flag.fault]
        if left == flags:
            attempt: Attempt = self._run(self._process.resolve_and_load, model, words)
        else:
            attempt = self._resolve(model, left)
        # Start-up stops at its first refusal. To reach the other flags, go on without those.
        while attempt.refusal:
            blamed = self._blamed(model, left, attempt.refusal)
            report.findings.append(_naming(blamed, attempt.refusal))
            if not blamed:
                return
            outcomes.update((flag.name, "refused") for flag in blamed)
            left = [flag for flag in left if flag not in blamed]
            attempt = self._resolve(model, left)
        for flag in left:
            reasons = (why for name, why in attempt.no_effect.items() if flag.is_named_in(name))
            outcomes[flag.name] = next((f"no effect: {why}" for why in reasons), "accepted")
        for section, facts in attempt.report.facts.items():
            report.facts.setdefault(section, {}).update(facts)
        report.findings += attempt.report.findings

    def _blamed(self, model: str, flags: list[Flag], refusal: Finding) -> list[Flag]:
        """Those that the refusal names, or else the last without which there is none."""
        if named := [flag for flag in flags if flag.is_named_in(refusal.cause)]:
            return named
        if not flags or self._resolve(model, []).refusal == refusal:
            return []  # It is the model.
        for flag in reversed(flags):
            others = [each for each in flags if each is not flag]
            if not self._resolve(model, others).refusal:
                return [flag]
        return []

    def _resolve(self, model: str, flags: list[Flag]) -> Attempt:
        words = [word for flag in flags for word in flag.words]
        return self._run(self._process.resolve, model, words)

    def _run(self, *call: Any) -> Any:
        if self._runner is None:
            real_gpu = self._process.card is None and on_gpu()
            start = processes.new_processes if real_gpu else processes.forks_of
            self._runner = self.enter_context(start(self._process.import_host))
        return self._runner(*call)


def _naming(blamed: list[Flag], refusal: Finding) -> Finding:
    """With each flag as it was typed, since the refusal may use another spelling, or none."""
    unnamed = ", ".join(flag.name for flag in blamed if flag.name not in refusal.cause)
    return dataclasses.replace(refusal, cause=f"{unnamed}: {refusal.cause}") if unnamed else refusal
