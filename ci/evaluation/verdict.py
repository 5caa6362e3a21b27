"""Whether a score meets its threshold, and the report of all such verdicts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Result:
    job: str
    entry: str
    status: Literal["passed", "failed", "skipped"]
    task: str = ""
    metric: str = ""
    rows: int | None = None
    score: float | None = None
    reference: float | None = None
    bound: float | None = None  # the worst score that passes
    note: str = ""
    could_fail: bool | None = None  # False where every score would have passed


def judge(
    threshold: Mapping[str, Any],
    score: float,
    rows: int,
    full_rows: int,
    transformers_score: Callable[[], float],
) -> dict[str, Any]:
    """The fields of a `Result`. A threshold is set for `full_rows`.

    On fewer rows, a published score says little, so transformers is run on the same ones. The
    margin then grows as the noise of a mean does, and lets at least one near tie go the other way.
    A threshold that no score could miss still passes, as version 1 of the catalogue has it.
    """
    published = "published" in threshold and rows == full_rows
    reference = threshold["published"] if published else transformers_score()
    widening = math.sqrt(full_rows / rows)
    if "max_drop" in threshold:
        bound = reference - max(threshold["max_drop"] * widening, (rows < full_rows) / rows)
        lowest = bound - 1e-9  # for a drop of exactly the margin
        passed, any_score_passes = score >= lowest, lowest <= 0
        why = "even a score of 0 passes. Use more rows, a stronger model or a smaller max_drop"
    else:
        bound = reference * (1 + (threshold["max_ratio"] - 1) * widening)
        passed, any_score_passes = score <= bound, bound == math.inf
        why = "the reference is infinite. Check the model and the data"
    could_fail = not (passed and any_score_passes)  # NaN misses every bound
    note = "against the published score" if published else "against transformers"
    return {
        "status": "passed" if passed else "failed",
        "rows": rows,
        "score": score,
        "reference": reference,
        "bound": bound,
        "note": note if could_fail else f"{note}. It could not have failed: {why}",
        "could_fail": could_fail,
    }


def write_report(results: Sequence[Result], folder: Path) -> str:
    """Writes results.json and summary.md, and returns the latter."""

    def cell(value: Any) -> str:
        text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
        return " ".join(text.replace("|", "/").split())

    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    records = [asdict(result) for result in results]
    columns = list(Result.__dataclass_fields__)
    table = [columns, ["---"] * len(columns), *(map(cell, each.values()) for each in records)]
    counts = (
        f"{sum(result.status == status for result in results)} {status}"
        for status in ("passed", "failed", "skipped")
    )
    summary = "".join(f"| {' | '.join(row)} |\n" for row in table) + f"\n{', '.join(counts)}.\n"
    if empty := [each for each in results if each.could_fail is False]:
        summary += f"\n{len(empty)} of the passes could not have failed, and so show nothing:\n\n"
        summary += "".join(f"- {x.entry} under {x.job}: {x.task}, {x.metric}\n" for x in empty)
    records = [{name: finite(value) for name, value in each.items()} for each in records]
    (folder / "results.json").write_text(json.dumps({"version": 1, "results": records}, indent=1))
    (folder / "summary.md").write_text(summary)
    return summary
