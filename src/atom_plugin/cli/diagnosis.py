"""What `doctor` finds out about the machine. It imports no host, since that takes long."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from atom_plugin import activation, machine
from atom_plugin.errors import AtomError
from atom_plugin.hosts import sglang, vllm
from atom_plugin.hosts.cards import CARDS_IN_A_NODE, Card
from atom_plugin.settings import Settings

_INSTALL = 'in a clone, run pip install ".[vllm]" or pip install ".[sglang]"'


@dataclass(frozen=True)
class Finding:
    level: str  # "error" if serving would fail, else "warning"
    cause: str
    fix: str


@dataclass
class Report:
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    def error(self, cause: str, fix: str) -> None:
        self.findings.append(Finding("error", cause, fix))

    def refusal(self, error: AtomError, fix: str = "do as it says") -> None:
        self.error(error.cause, error.fix or fix)

    def warn(self, cause: str, fix: str) -> None:
        self.findings.append(Finding("warning", cause, fix))


def gib(size: float) -> float:
    return round(size / 2**30, 2)


def examine_machine(report: Report, card: Card | None = None) -> None:
    """With a `card`, as if the machine had a node's worth of those."""
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    report.facts["hardware"] = {
        "cpu": name[1] if name else platform.machine(),
        "cores": machine.usable_cores(),
        "free_memory_gib": gib(machine.free_memory()),
        "gpus": [],
    }
    _examine_hosts(report)
    try:
        activation.mode()
        settings = Settings.from_env()
    except AtomError as error:
        report.refusal(error, "correct or unset that variable")
        return
    if card:
        _describe_card(report, card, settings)
    elif find_spec("torch"):  # A host brings it.
        _examine_backend(report, settings)


def _describe_card(report: Report, card: Card, settings: Settings) -> None:
    if settings.backend not in (None, "aiter", "triton"):
        report.error(
            f"ATOM_BACKEND={settings.backend} would not use a GPU", "unset it, or drop --gpu"
        )
        return
    described = f"{card.name}, {gib(card.memory)} GiB"
    report.facts["hardware"]["gpus"] = [f"{described} (a dry run for up to {CARDS_IN_A_NODE})"]
    why = "ATOM_BACKEND asks for it" if settings.backend else "an AMD GPU, with AITER assumed"
    report.facts["backend"] = {"name": settings.backend or "aiter", "isa": card.arch, "why": why}


def _examine_hosts(report: Report) -> None:
    hosts = report.facts["hosts"] = {}
    for host in (vllm.HOST, sglang.HOST):
        with contextlib.suppress(PackageNotFoundError):
            supported = host.version in host.supported
            hosts[host.package] = f"{host.version} ({'supported' if supported else 'untested'})"
            if not supported:
                report.warn(
                    f"{host.package} {host.version} is untested. Start-up will check its seams",
                    f"install one of {', '.join(host.supported)}",
                )
            allowed = f"{host.package.upper()}_PLUGINS"
            if "atom" not in os.environ.get(allowed, "atom").replace(" ", "").split(","):
                report.error(f"{allowed} keeps the plugin from loading", "add atom to it")
    if not hosts:
        report.error("neither vLLM nor SGLang is installed", _INSTALL)
    if "vllm" in hosts and os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        report.error("VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins", "unset it")


def _examine_backend(report: Report, settings: Settings) -> None:
    import torch

    from atom_plugin.kernels import selection

    try:
        backend, on_gpu = selection.backend(), selection.on_gpu()
    except AtomError as error:
        report.refusal(error, "do as it says, or see docs/troubleshooting.md")
        return
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    report.facts["hardware"]["gpus"] = [f"{c.name}, {gib(c.total_memory)} GiB" for c in cards]
    if settings.backend:
        why = "ATOM_BACKEND asks for it"
    elif not on_gpu:
        why = "there is no GPU"
    elif backend.name == "aiter":
        why = "an AMD GPU, with AITER installed"
    else:
        why = "a GPU, but no usable AITER for it"
    if backend.name == "cpu":
        why += (
            "; ATOM_ISA names the instructions" if settings.isa else "; the CPU's best instructions"
        )
    report.facts["backend"] = {"name": backend.name, "isa": backend.isa, "why": why}
