"""ci/accuracy can fail: on a faulty model, and on a mistake in its arguments."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from ci.evaluation import catalogue
from ci.evaluation.__main__ import main
from tests.ci.faulty import FAULTS
from tests.oracle import TEXTS

ROOT = Path(__file__).parents[2]


def test_an_unknown_label_is_refused_before_anything_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVS", str(tmp_path))
    run = subprocess.run(
        [ROOT / "ci/accuracy", "--label", "ci:nope"], text=True, capture_output=True
    )
    assert run.returncode == 2 and "ci:nope" in run.stderr and "ci:full" in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--limit 0", "at least 1"),
        ("--entry nope", "no entry nope"),
        ("--catalogue x", "x: No such"),
    ],
)
def test_a_bad_argument(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["--label", "ci:atom", *arguments.split()])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_model_fails_the_job(tmp_path, fault):
    entries = {entry["name"]: entry for entry in catalogue.load()}
    del entries["smollm2"]["tasks"]["decode"]
    if fault == "none":  # A stored catalogue may hold a threshold that cannot fail.
        thresholds = {"exact_match": {"max_drop": 0.125, "source": "transformers"}}
        entries["smollm2"]["tasks"]["gsm8k"] = {"rows": 1, "thresholds": thresholds}
    chosen = [entries["smollm2"], entries["smollm2-fp32"], entries["llama3-8b"]]
    chosen[-1]["hardware"]["amd_gpus"] = 1000
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"version": 1, "entries": chosen}))
    rows = [{"text": text.rstrip(",:"), "question": "q", "answer": "a"} for text in TEXTS * 2]
    for name in ("lambada_test", "gsm8k_test", "gsm8k_train"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    python = (
        subprocess.check_output([ROOT / "ci/env", "no-host"], text=True).strip() + "/bin/python"
    )
    command = [python, "-m", "tests.ci.faulty", fault, "--label", "ci:atom", "--limit", "3"]
    command += ["--catalogue", tmp_path / "c.yaml", "--data-dir", tmp_path, "--output", tmp_path]
    run = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert run.returncode == (fault != "none"), run.stdout + run.stderr[-3000:]
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    status = {each["metric"] or each["entry"]: each["status"] for each in results}
    assert status["mean_error"] == ("passed" if fault == "none" else "failed")
    assert status["llama3-8b"] == "skipped"
    if fault == "none":
        assert status["exact_match"] == "passed"
        assert "- smollm2 under atom: gsm8k, exact_match" in run.stdout
    if fault == "decode":  # which is why LAMBADA is not enough
        assert status["perplexity"] == "passed"
