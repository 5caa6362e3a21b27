"""Runs the accuracy jobs of a label, and exits non-zero on a miss."""

import argparse
import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from ci.evaluation import catalogue
from ci.evaluation.verdict import Result, judge, write_report
from ci.gate import LABELS


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.limit is not None and args.limit < 1:
        parser.error("--limit must be at least 1")
    try:
        entries = catalogue.load(args.catalogue)
    except catalogue.CatalogueError as error:
        parser.exit(2, f"{error}\n")
    names = [entry["name"] for entry in entries]
    if unknown := set(args.entry or ()).difference(names):
        parser.error(f"no entry {', '.join(sorted(unknown))}. There are: {', '.join(names)}")
    work = [
        (job, entry)
        for entry in entries
        for job in LABELS[args.label]
        if job in entry["jobs"] and entry["name"] in (args.entry or names)
    ]

    from ci.evaluation import tasks  # Slow to import, so the mistakes above come first.

    try:
        for task in {task for _, entry in work for task in entry["tasks"] if args.data_dir}:
            tasks.data_files(task, args.data_dir)
        args.output.mkdir(parents=True, exist_ok=True)
    except (tasks.JobError, OSError) as error:
        parser.exit(2, f"{error}\n")
    results: list[Result] = []
    write_report(results, args.output)  # An earlier run's must not be taken for this one's.
    for number, (job, entry) in enumerate(work, 1):
        print(f"\n=== {number} of {len(work)}: {entry['name']} under {job}", flush=True)
        try:
            for result in _evaluate(job, entry, args):
                results.append(result)
        except Exception as error:  # The other entries still run, and the report says why.
            traceback.print_exc()
            results.append(Result(job, entry["name"], "failed", note=repr(error)[:300]))
        write_report(results, args.output)
    print(f"\n{write_report(results, args.output)}")
    statuses = {result.status for result in results}
    if statuses <= {"skipped"}:
        print("Nothing was evaluated, which is no pass.", file=sys.stderr)
    return 0 if statuses - {"skipped"} == {"passed"} else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ci/accuracy", description=__doc__)
    add = parser.add_argument
    add("--label", required=True, choices=LABELS)
    add("--data-dir", type=Path, metavar="DIR", help="read the data here, not from the hub")
    add("--limit", type=int, metavar="N", help="at most this many rows of each task")
    add("--entry", action="append", metavar="NAME", help="only this entry (may be repeated)")
    add("--catalogue", type=Path, default=catalogue.DEFAULT, metavar="FILE")
    add("--output", type=Path, default=Path("accuracy-results"), metavar="DIR")
    add("--installed", action="store_true", help="use this Python's torch and host, as on ROCm")
    return parser


def _evaluate(job: str, entry: catalogue.Entry, args: argparse.Namespace) -> Iterator[Result]:
    from ci.evaluation import subjects

    if lacking := _missing_hardware(**entry["hardware"]):
        yield Result(job, entry["name"], "skipped", note=lacking)
        return
    tasks = _tasks_of(entry["model"], args.data_dir, bool(entry["hardware"]["amd_gpus"]))
    measured = {}
    with subjects.start(job, entry, _installed_bin(job) if args.installed else None) as it:
        for task, settings in entry["tasks"].items():
            rows = min(settings["rows"], args.limit or settings["rows"])
            print(f"--- {task}, {rows} rows", flush=True)
            if task == "decode":
                measured[task] = rows, *tasks.decode(it, rows)
            else:
                measured[task] = rows, tasks.harness_scores(task, it.lm, rows), None
    del it  # transformers may need its memory
    for task, (rows, scores, baseline) in measured.items():
        for metric, threshold in entry["tasks"][task]["thresholds"].items():

            def reference(task=task, rows=rows, metric=metric, baseline=baseline) -> float:
                return (baseline or tasks.transformers_scores(task, rows))[metric]

            # Decoding is held against bf16's error on the very same tokens, at any number of rows.
            full_rows = rows if baseline else entry["tasks"][task]["rows"]
            fields = judge(threshold, float(scores[metric]), rows, full_rows, reference)
            yield Result(job, entry["name"], task=task, metric=metric, **fields)


def _installed_bin(job: str) -> Path:
    """vLLM is started by its script, which a system's Python keeps in another folder."""
    return Path(sysconfig.get_path("scripts")) if job == "vllm" else Path(sys.executable).parent


@functools.cache
def _tasks_of(model: str, data_dir: Path | None, on_gpu: bool):
    from ci.evaluation.tasks import Tasks

    return Tasks(model, data_dir, on_gpu)


def _missing_hardware(amd_gpus: int, memory_gib: float) -> str | None:
    import psutil
    import torch

    needed = memory_gib * 2**30
    if not amd_gpus:
        return (
            f"needs {memory_gib} GiB of memory" if psutil.virtual_memory().total < needed else None
        )
    cards = range(torch.cuda.device_count() if torch.version.hip else 0)
    if sum(torch.cuda.get_device_properties(i).total_memory >= needed for i in cards) < amd_gpus:
        return f"needs {amd_gpus} AMD GPU with {memory_gib} GiB, and torch's ROCm build"
    return None


if __name__ == "__main__":
    sys.exit(main())
