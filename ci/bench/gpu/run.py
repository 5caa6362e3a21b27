"""Runs the parts in turn, since each needs all of a card, and writes the report after each."""

import traceback

from ci.bench.gpu import machine, parts
from ci.bench.gpu.report import Part, Report
from ci.evaluation import catalogue


class BadArgument(Exception):
    """Found before anything has run."""


def everything(args, flags, names):
    """Returns the exit status."""
    entry = _entry(args.entry)
    model, timeout = args.model or entry["model"], args.timeout
    accuracy = ["--label", f"ci:{parts.HOST}", "--entry", args.entry]
    accuracy += ["--data-dir", args.data_dir] if args.data_dir else []
    accuracy += ["--limit", str(args.limit)] if args.limit else []
    jobs = {
        "doctor": lambda part: parts.doctor(part, model, flags, timeout),
        "self-check": lambda part: parts.self_check(part, timeout),
        "accuracy": lambda part: parts.accuracy(part, accuracy, timeout),
        "plugin": lambda part: parts.server(part, model, flags, timeout, args.rounds),
        "stock": lambda part: parts.server(part, model, flags, timeout, args.rounds),
    }
    planned = [Part(name) if name in names else Part(name, status="skipped") for name in jobs]
    report = Report(args.output, machine.describe(), planned, flags)
    try:
        report.write()
    except OSError as error:
        raise BadArgument(f"cannot write {args.output}: {error.strerror}") from None
    return in_turn(report, jobs)


def in_turn(report, jobs):
    chosen = [part for part in report.parts if part.status != "skipped"]
    try:
        for part in chosen:
            print(f"{part.name}: ", end="", flush=True)
            _run(part, jobs[part.name])
            print(part.status)
            report.write()
    except KeyboardInterrupt:
        print("interrupted")
        report.write()
    print(f"The report is {report.path}. Read it before you attach it.")
    return 0 if all(part.status == "passed" for part in chosen) else 1


def _run(part, job):
    try:
        job(part)
        part.status = "passed"
    except parts.Failure as failure:
        part.status, part.fault = "failed", str(failure)
    except Exception:  # A fault of this program's is reported too, and costs no other part.
        part.status, part.fault = "failed", traceback.format_exc()


def _entry(name):
    """The others would run on the CPU."""
    on_gpu = {
        each["name"]: each
        for each in catalogue.load()
        if each["hardware"]["amd_gpus"] and parts.HOST in each["jobs"]
    }
    if name not in on_gpu:
        raise BadArgument(f"no GPU entry {name}. There are: {', '.join(on_gpu)}")
    return on_gpu[name]
