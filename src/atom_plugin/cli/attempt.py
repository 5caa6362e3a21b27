"""One try at a command line, in a process that has imported the host and is then thrown away."""

import contextlib
import importlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch

from atom_plugin import activation
from atom_plugin.cli import meta_model, model_diagnosis, rank_memory, serve_flags
from atom_plugin.cli.diagnosis import Finding, Report, gib
from atom_plugin.errors import AtomError
from atom_plugin.hosts import dry_run
from atom_plugin.hosts.cards import Card
from atom_plugin.hosts.flags import NoEffect
from atom_plugin.hosts.loading import FP8_CACHES
from atom_plugin.kernels import selection
from atom_plugin.kernels.aiter import calls
from atom_plugin.log import logger
from atom_plugin.models.config_file import architecture_of, read_raw
from atom_plugin.models.loading import Source
from atom_plugin.speculation.config import Method
from atom_plugin.weights.index import Stored, read_index

_SEE_FEATURES = "nothing, if that is what you meant. docs/features.md lists what is ours"


@dataclass
class Attempt:
    refusal: Finding | None = None  # of the command line, before anything would be loaded
    no_effect: dict[str, str] = field(default_factory=dict)  # why, by the flag's name
    report: Report = field(default_factory=Report)


@dataclass(frozen=True)
class HostProcess:
    """Its methods are called in that process."""

    host: str
    card: Card | None  # None is this machine

    def import_host(self) -> None:
        with open(os.devnull, "w") as nowhere:  # The hosts log to both, and the report is ours.
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        dry_run.prepare_process(self.card)
        try:
            self._shell.import_host(self.card)
        except SystemExit as stop:
            raise AtomError(str(stop).removeprefix("atom: ")) from None
        except AtomError:
            raise
        except Exception as error:  # Importing a host runs all manner of libraries.
            cause = f"{self.host} cannot be imported: {_one_line(error)}"
            raise AtomError(cause, "install it again: see docs/compatibility.md") from None

    def read_flags(self, model: str, words: Sequence[str]) -> list[serve_flags.Flag]:
        return serve_flags.read(words, lambda some: self._shell.parse(model, some))

    def resolve(self, model: str, words: Sequence[str]) -> Attempt:
        return self._attempt(model, words, load=False)

    def resolve_and_load(self, model: str, words: Sequence[str]) -> Attempt:
        return self._attempt(model, words, load=True)

    def _attempt(self, model: str, words: Sequence[str], load: bool) -> Attempt:
        attempt = Attempt()
        logger.addHandler(_Listener(attempt))
        try:
            served = self._shell.configure(model, words)
        except AtomError as error:
            attempt.refusal = Finding("error", error.cause, error.fix or "do as it says")
        except (Exception, SystemExit) as error:  # The hosts refuse with any class.
            cause = f"{self.host} stops with {_one_line(error)}"
            attempt.refusal = Finding("error", cause, "correct the flags or the config")
        else:
            try:
                self._examine(attempt.report, served, load)
            except AtomError as error:
                attempt.report.facts.setdefault("model", {})["support"] = "refused"
                attempt.report.refusal(error)
        return attempt

    @property
    def _shell(self) -> ModuleType:
        return importlib.import_module(f"atom_plugin.hosts.{self.host}.dry_run")

    def _examine(self, report: Report, served: dry_run.Resolved, load: bool) -> None:
        raw, ours = read_raw(served.path, served.revision), isinstance(served, dry_run.Serving)
        report.facts["model"] = {
            "architecture": architecture_of(raw),
            "format": model_diagnosis.format_name(raw),
            "support": "supported" if ours else "fallback",
            "ours": ours,
        }
        if not load:
            return
        report.facts["model"]["ranks"] = served.ranks
        if selection.on_gpu() and served.ranks > (cards := torch.cuda.device_count()):
            cause = f"{served.ranks} ranks need as many cards, and the machine has {cards}"
            report.error(cause, "use fewer ranks, stages or replicas, or more nodes")
        if isinstance(served, dry_run.Serving):
            with calls.assuming_all_present() if self.card else contextlib.nullcontext():
                self._examine_ours(report, served)
        else:
            self._examine_hosts_own(report, served)

    def _examine_ours(self, report: Report, serving: dry_run.Serving) -> None:
        source, asked = Source(serving.fields, _index(report, serving)), serving.speculation
        draft = _draft_source(report, serving, source)
        fp8_cache = serving.kv_dtype in FP8_CACHES
        new_backend = meta_model.gpu_backend if selection.on_gpu() else meta_model.reference_backend
        ranks = [
            meta_model.build(
                source,
                serving.dtype,
                new_backend(),
                serving.limits,
                mesh,
                fp8_cache,
                asked,
                draft,
                layers,
                serving.uses,
            )
            for mesh in meta_model.end_meshes(serving.parallelism)
            for layers in serving.stage_layers
        ]
        fullest = max(ranks, key=lambda rank: rank.weight_bytes)
        dtype = str(serving.dtype).removeprefix("torch.")
        report.facts["model"] |= {
            "dtype": dtype,
            "weights": fullest.weight_format,
            "kv_dtype": "fp8" if fp8_cache else dtype,
            "context": serving.limits.context,
            "speculation": asked.method.value if asked else "none",
        }
        blocks = max(rank_memory.examine(report, serving, fullest) // serving.block_size, 1)
        if selection.on_gpu():
            kernels = meta_model.gpu_kernels(
                ranks, lambda spec: self._shell.meta_cache(spec, blocks, serving.block_size)
            )
            report.facts |= {"kernels": kernels.backends, "kernel_notes": kernels.notes}
        else:
            report.facts["kernels"] = meta_model.cpu_kernels(fullest)

    def _examine_hosts_own(self, report: Report, served: dry_run.Resolved) -> None:
        model_diagnosis.hosts_that_have([self.host], report.facts["model"]["architecture"])
        attention = selection.backend().name if activation.mode() == "full" else "host"
        report.facts["kernels"] = {"attention": attention, "experts": "host", "linear": "host"}
        if (index := _index(report, served)) is None:
            cause = "the memory of the host's own model is not known from its config"
            report.warn(cause, "name a checkpoint that has its weights, to check that they fit")
            return
        weights, total = model_diagnosis.weight_bytes(index), rank_memory.capacity(1)
        report.facts["model"]["weights_gib"] = gib(weights)
        if weights > total * served.ranks:
            cause = f"the model does not fit: its weights take {gib(weights)} GiB"
            report.error(f"{cause}, on {served.ranks} ranks of {gib(total)} GiB", "use more ranks")


class _Listener(logging.Handler):
    """Start-up says in its log what it makes of the flags and the model."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._attempt = attempt

    def emit(self, record: logging.LogRecord) -> None:
        why, cause = vars(record).get("no_effect"), record.getMessage().removeprefix("atom: ")
        findings = self._attempt.report.findings
        if isinstance(why, NoEffect):
            self._attempt.no_effect[vars(record)["flag"]] = why.value
        elif record.levelno >= logging.WARNING and all(each.cause != cause for each in findings):
            self._attempt.report.warn(cause, _SEE_FEATURES)


def _draft_source(report: Report, serving: dry_run.Serving, target: Source) -> Source | None:
    asked = serving.speculation
    if not asked or asked.method is Method.NGRAM:
        return None
    if (asked.model, asked.revision) == (serving.path, serving.revision):
        return Source(asked.fields, target.index)
    draft = dry_run.Resolved(asked.model, asked.revision, serving.ranks)
    return Source(asked.fields, _index(report, draft, "draft_tensors"))


def _index(
    report: Report, served: dry_run.Resolved, fact: str = "tensors"
) -> dict[str, Stored] | None:
    """None where the config is all that there is."""
    facts = report.facts["model"]
    facts[fact] = "implied by config.json"
    if dry_run.has_weights(served.path):
        index = read_index(served.path)
    elif Path(served.path).is_dir():
        return None
    else:
        try:
            index = read_index(served.path, served.revision)
        except AtomError as error:
            cause = f"the tensors of {served.path} were not checked: {error.cause}"
            report.warn(cause, error.fix or "try again")
            return None
    facts[fact] = "read from the checkpoint's headers"
    return index


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
