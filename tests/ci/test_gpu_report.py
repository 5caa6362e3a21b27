"""`ci/benchmark gpu`, in the parts that need no GPU."""

import argparse
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ci.bench.gpu import __main__ as command
from ci.bench.gpu import machine, parts, run
from ci.bench.gpu.report import TAIL_LINES, Part, Report

ROOT = Path(__file__).parents[2]


def written(folder, *some, flags=()):
    Report(folder / "report.md", "facts", some, flags).write()
    return (folder / "report.md").read_text()


def python(code, timeout=600):
    return lambda part: parts.run_command(part, [sys.executable, "-c", code], timeout)


def test_without_a_gpu_it_refuses_and_leaves_nothing(tmp_path):
    hidden = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "")
    env = os.environ | hidden | {"ENVS": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    ran = subprocess.run(
        [ROOT / "ci/benchmark", "gpu"], cwd=tmp_path, env=env, text=True, capture_output=True
    )
    assert ran.returncode == 2 and "no GPU" in ran.stderr and ran.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--rounds 0", "above 0"),
        ("-- --api-key=sesame --port 1", "drop --api-key and --port:"),
        (" ".join(f"--skip {part}" for part in command.PARTS), "nothing to run"),
    ],
)
def test_a_bad_argument(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        command.main(words.split())
    assert cause in capsys.readouterr().err


def test_an_entry_that_would_run_on_the_cpu_is_refused():
    with pytest.raises(run.BadArgument, match="There are: llama3-8b"):
        run.everything(argparse.Namespace(entry="smollm2"), [], command.PARTS)


def test_a_failing_part_loses_no_other(tmp_path):
    jobs = {
        "exits": python("import sys; print(*range(500), sep='.\\n', file=sys.stderr); exit(3)"),
        "crashes": python("import os; print('so far'); os.kill(os.getpid(), 9)"),
        "hangs": python("import time; time.sleep(600)", timeout=0.1),
        "missing": lambda part: parts.run_command(part, [tmp_path / "absent"], 600),
        "works": python("import sys; print('all right'); print('chatter', file=sys.stderr)"),
    }
    report = Report(tmp_path / "r.md", "facts", [*map(Part, jobs), Part("left", status="skipped")])
    assert run.in_turn(report, jobs) == 1
    text = report.path.read_text()
    assert [part.status for part in report.parts] == [*["failed"] * 4, "passed", "skipped"]
    for said in ("exited with 3", "signal 9", "\nso far\n", "not finished after", "No such file"):
        assert said in text
    assert f"\n{500 - TAIL_LINES}.\n" in text and f"\n{499 - TAIL_LINES}.\n" not in text
    assert "\nall right\n" in text and "\nchatter\n" not in text


def test_an_interrupt_keeps_what_has_finished(tmp_path):
    def interrupted(part):
        raise KeyboardInterrupt

    jobs = {"first": python("print('kept')"), "second": interrupted}
    report = Report(tmp_path / "r.md", "facts", list(map(Part, jobs)))
    assert run.in_turn(report, jobs) == 1
    assert "\nkept\n" in report.path.read_text()
    assert "| second | not finished |" in report.path.read_text()


def test_a_part_leaves_no_orphan_to_hold_a_card():
    part = Part("any")
    python("import subprocess; print(subprocess.Popen(['sleep', '600']).pid)")(part)
    orphan = int(part.result)
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE


def test_no_secret_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame-in-a-variable")
    monkeypatch.setenv("ANY_PER_TOKEN", "1")
    flags = [
        "--hf-token",
        "sesame-in-a-flag",
        "--admin-api-key=sesame-joined",
        "--tokenizer",
        "mine",
    ]
    log = f"""sesame-in-a-variable, then sesame-in-a-flag, in {Path.home()}/models
        Args(api_key=['sesame1'], hf_token=None, max_tokens=1, "password": "sesame2")
        https://me:sesame3@example.com/x?X-Amz-Signature=sesame4&part=1 Bearer sesame5
        hf_{'sesame' * 6}"""
    text = written(tmp_path, Part("any", flags, "failed", log, log, log), flags=flags)
    assert "sesame" not in text and " in ~/models" in text
    for kept in ("--tokenizer mine", "hf_token=None, max_tokens=1", "example.com/x", "part=1"):
        assert kept in text


def test_other_peoples_text_stays_text(tmp_path):
    from markdown_it import MarkdownIt

    text = "```\n# heading\n````\n<b>bold</b> @name | [link](x)\n\x1b[31m10%\r100%\x1b[0m\r\n"
    tokens = MarkdownIt().parse(written(tmp_path, Part("any", [text], "failed", text, text, text)))
    blocks = [token.content for token in tokens if token.type == "fence"]
    assert blocks[-3:] == ["```\n# heading\n````\n<b>bold</b> @name | [link](x)\n100%\n"] * 3
    assert not any("heading" in token.content for token in tokens if token.type != "fence")


def test_the_speeds_are_compared_where_both_have_one(tmp_path):
    ours, stock = Part("plugin", scores={"a": 30, "b": 7}), Part("stock", scores={"a": 20})
    assert "| a | 30.0 | 20.0 | 1.50 |\n| b | 7.0 |  |  |" in written(tmp_path, ours, stock)


@pytest.mark.slow
def test_the_machine_is_described(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "abc")
    monkeypatch.setenv("HIP_FORCE_DEV_KERNARG", "1")
    monkeypatch.setenv("UNRELATED", "private")
    lines = machine.describe().splitlines()
    for package in ("atom-plugin", "vllm", "torch"):
        assert f"{package} {importlib.metadata.version(package)}" in lines
    assert {"VLLM_API_KEY is set", "HIP_FORCE_DEV_KERNARG=1"} <= set(lines)
    assert any(line.startswith("ROCm") for line in lines) and "UNRELATED" not in str(lines)


@pytest.mark.slow
def test_the_self_check_part():
    part = Part("self-check")
    parts.self_check(part, 600, ["--quick", "--dtype", "bfloat16"])
    assert "| attention" in part.result and part.result.endswith("\n0 failed.\n")


@pytest.mark.slow
def test_the_accuracy_part(tmp_path):
    """In the environment that has lm-eval."""
    env = subprocess.check_output([ROOT / "ci/env", "no-host"], text=True).strip()
    code = """if True:
        from ci.bench.gpu import parts, report
        part = report.Part("accuracy")
        parts.accuracy(part, "--label ci:atom --entry smollm2-fp32 --limit 2".split(), 600)
        print(part.result)"""
    printed = subprocess.check_output([f"{env}/bin/python", "-c", code], cwd=ROOT, text=True)
    assert "| smollm2-fp32 | passed |" in printed and "2 passed, 0 failed" in printed
