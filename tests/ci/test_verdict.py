"""When a score passes, and what the report says."""

import json
import math

import pytest

from ci.evaluation import catalogue
from ci.evaluation.verdict import Result, judge, write_report

DROP, RATIO = {"max_drop": 0.02}, {"max_ratio": 1.02}


@pytest.mark.parametrize(
    "threshold, rows, passing, failing",
    [
        (DROP, 400, 0.48, 0.479),
        (DROP, 100, 0.46, 0.459),
        (DROP, 4, 0.25, 0.24),
        (RATIO, 400, 0.509, 0.511),
        (RATIO, 100, 0.519, 0.521),
        (DROP | {"published": 0.9}, 400, 0.88, 0.87),
        (DROP | {"published": 0.9}, 100, 0.46, 0.459),  # It was not published for these rows.
        (DROP, 400, 1.0, math.nan),
        (RATIO, 400, 0.0, math.nan),
    ],
)
def test_bounds(threshold, rows, passing, failing):
    statuses = [judge(threshold, x, rows, 400, lambda: 0.5)["status"] for x in (passing, failing)]
    assert statuses == ["passed", "failed"]


@pytest.mark.parametrize(
    "threshold, rows, reference, could_fail",
    [
        (DROP, 400, 0.0, False),
        (DROP, 400, 0.02, False),
        (DROP, 400, 0.0225, True),
        ({"max_drop": 0}, 400, 0.0, False),
        ({"max_drop": 0.3}, 400, 0.1 + 0.2, False),  # which is a last bit above 0.3
        (DROP, 100, 0.04, False),  # Fewer rows widen the margin.
        (DROP, 100, 0.05, True),
        (DROP, 1, 1.0, False),
        (DROP | {"published": 0.01}, 400, 0.5, False),
        (RATIO, 400, math.inf, False),
        (RATIO, 400, 0.0, True),
        (RATIO, 400, 25.0, True),
    ],
)
def test_it_says_when_the_worst_score_would_pass(threshold, rows, reference, could_fail):
    worst = 0.0 if "max_drop" in threshold else math.inf
    at_worst, at_par = (
        judge(threshold, score, rows, 400, lambda: reference) for score in (worst, reference)
    )
    assert at_worst["status"] == ("failed" if could_fail else "passed")
    assert (at_par["status"], at_par["could_fail"]) == ("passed", could_fail)
    assert ("could not have failed" in at_par["note"]) != could_fail


def test_each_of_our_published_thresholds_can_fail():
    verdicts = [
        judge(threshold, 0.0, task["rows"], task["rows"], None)["status"]
        for entry in catalogue.load()
        for task in entry["tasks"].values()
        for threshold in task["thresholds"].values()
        if "published" in threshold and "max_drop" in threshold
    ]
    assert set(verdicts) == {"failed"}


def test_the_report_names_a_pass_that_could_not_have_failed(tmp_path):
    def at_par(entry, score):
        fields = judge(DROP, score, 8, 8, lambda: score)
        return Result("atom", entry, task="gsm8k", metric="exact_match", **fields)

    sound, empty = at_par("strong", 0.5), at_par("weak", 0.0)
    assert "could not have failed" not in write_report([sound], tmp_path)
    summary = write_report([sound, empty], tmp_path)
    assert "2 passed, 0 failed, 0 skipped.\n\n1 of the passes could not have failed" in summary
    assert summary.endswith("\n\n- weak under atom: gsm8k, exact_match\n")
    stored = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [each["could_fail"] for each in stored] == [True, False]


def test_the_report(tmp_path):
    results = [Result("atom", "a", "failed", score=math.nan), Result("vllm", "b", "skipped")]
    assert "0 passed, 1 failed, 1 skipped" in write_report(results, tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(each["status"], each["score"]) for each in stored] == [
        ("failed", None),
        ("skipped", None),
    ]
    assert "| vllm | b | skipped |" in (tmp_path / "summary.md").read_text()
