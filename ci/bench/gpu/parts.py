"""Each function runs one part in other processes, and fills in its `Part` as it goes."""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import httpx

from ci.bench.contenders import Contender, end_session
from ci.bench.gpu.machine import ROOT
from ci.bench.workloads import Workload

HOST = "vllm" if find_spec("vllm") else "sglang"
_SCRIPTS = Path(sysconfig.get_path("scripts"))
_SMALL_VOCABULARY = 30_000
WORKLOADS = (
    Workload("1 client, 1,024 in, 256 out", 1, 1024, 256, vocabulary=_SMALL_VOCABULARY),
    Workload("64 clients, 1,024 in, 256 out", 64, 1024, 256, vocabulary=_SMALL_VOCABULARY),
    Workload("prompt of 4,000", 1, 4000, 1, scored="prompt", vocabulary=_SMALL_VOCABULARY),
)


class Failure(Exception):
    """Of one part. The others still run."""


def doctor(part, model, flags, timeout):
    run_command(part, [_SCRIPTS / "atom-plugin", "doctor", model, "--", *flags], timeout)


def self_check(part, timeout, options=()):
    run_command(part, [_SCRIPTS / "atom-plugin", "check-kernels", *options], timeout)


def accuracy(part, options, timeout):
    """`options` are ci/accuracy's."""
    if not find_spec("lm_eval"):
        raise Failure('lm-eval is not installed: run pip install ".[accuracy]"')
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ci.evaluation", "--installed", *options]
        try:
            run_command(part, [*command, "--output", folder], timeout)
        finally:
            summary, printed = Path(folder, "summary.md"), part.result
            part.result = summary.read_text() if summary.is_file() else ""
            part.log = part.log or printed


def server(part, model, flags, timeout, rounds, workloads=WORKLOADS):
    """The part that is named plugin has it, and the other differs in nothing else."""
    ours = part.name == "plugin"
    launch = {
        "vllm": [_SCRIPTS / "vllm", "serve"],
        "sglang": [sys.executable, "-m", "sglang.launch_server", "--model-path"],
    }
    part.command = [*launch[HOST], model, *flags, *(["--plugin", "atom"] if ours else [])]
    env = {"ATOM_PLUGIN": "0", "VLLM_API_KEY": ""}  # Our images turn the plugin on.
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        contender = Contender(part.name, "", part.command, env, log=log, patience=timeout)
        try:
            with contender.serving():
                if not ours and "atom: active" in _read(log):
                    raise Failure("the plugin is active in the stock host: see its --config")
                part.result = f"It started in {contender.start_seconds:.0f} s.\n"
                _measure(part, contender, workloads, rounds)
        except SystemExit as stop:  # The rest of it is the log.
            raise Failure(str(stop).partition(":\n")[0]) from None
        finally:
            part.log = _read(log)
            said = (line.partition("atom: ") for line in part.log.splitlines())
            ours_once = dict.fromkeys(mark + text for _, mark, text in said if mark)
            part.result += "\n".join(line for line in ours_once if "atom: loading" not in line)


def run_command(part, command, timeout):
    part.command = command
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                command,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failure(f"it had not finished after {timeout} s") from None
        finally:
            end_session(process)
            part.result, part.log = _read(out), _read(err)
    if status:
        raise Failure(f"it exited with {status}" if status > 0 else f"signal {-status} ended it")


def _measure(part, contender, workloads, rounds):
    """A first round is left out, since kernels are compiled in it."""
    listed = httpx.get(f"{contender.url}/v1/models", timeout=60, trust_env=False)
    name, faults = listed.raise_for_status().json()["data"][0]["id"], []
    for workload in workloads:
        try:
            _, *scores = (workload.run(contender, name, seed) for seed in range(rounds + 1))
        except (SystemExit, httpx.HTTPError) as error:  # The next may be within its limits.
            faults.append(f"{workload.name}: {error}")
            continue
        part.scores[workload.name] = statistics.median(scores)
        part.result += f"{workload.name}: {', '.join(f'{each:.1f}' for each in scores)}\n"
    if faults:
        raise Failure("\n".join(faults))


def _read(path):
    return path.read_bytes().decode(errors="replace")
