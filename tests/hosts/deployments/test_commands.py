"""Serve commands that real deployments use, each through the doctor's dry run."""

from pathlib import Path

import pytest
import yaml

from tests.conftest import HOST
from tests.hosts.deployments.conftest import MODELS, RANKS, errors

pytestmark = pytest.mark.slow

COMMANDS = yaml.safe_load(Path(__file__).with_name("commands.yaml").read_text())[HOST]
DEEPSEEK_BILLIONS_OUTSIDE_EXPERTS = 17  # which each replica holds
# Of a parameter. An FP4 model keeps its attention and its embedding wider.
LEAST_AND_MOST_BYTES = {
    "bfloat16": (2, 2.1),
    "fp8": (1, 1.5),
    "mxfp4": (0.53, 0.85),
    "int4": (0.56, 0.65),
}


def cases():
    for entry in COMMANDS:
        for card in entry.get("cards", ["mi355x"]):
            for ranks in entry["ranks"]:
                name = "-".join([entry["model"], *entry.get("with", "").split(), card, str(ranks)])
                yield pytest.param(entry, card, ranks, id=name)


@pytest.mark.parametrize("entry, card, ranks", list(cases()))
def test_its_outcome(dry_run, folder_of, entry, card, ranks):
    flags = f"{RANKS} {ranks} {entry.get('flags', '')}"
    if "draft" in entry:
        flags = flags.replace("DRAFT", str(folder_of(entry["draft"])))
    report = dry_run(folder_of(entry["model"]), card, flags)
    refused = [name for name, outcome in report.facts["flags"].items() if outcome == "refused"]
    assert refused == entry.get("refused", []), errors(report)
    assert all(name in " ".join(errors(report)) for name in refused)
    assert report.ok == (not refused), errors(report)
    assert report.facts["model"]["ours"] != entry.get("handed_over", False)
    if report.ok and report.facts["model"]["ours"]:
        check_ours(report.facts, entry)


def check_ours(facts, entry):
    model = MODELS[entry["model"]]
    narrowest = facts["model"]["weights"].rpartition("+")[2]
    assert narrowest == entry.get("weights", model["weights"])
    least, most = LEAST_AND_MOST_BYTES[narrowest]
    held = facts["memory_per_rank"]["weights_gib"] * 2**30 * facts["model"]["ranks"]
    billions = model["billions"] + (MODELS[entry["draft"]]["billions"] if "draft" in entry else 0)
    billions += (entry.get("expert_replicas", 1) - 1) * DEEPSEEK_BILLIONS_OUTSIDE_EXPERTS
    assert 0.98 * least <= held / (billions * 1e9 * entry.get("padding", 1)) <= most
    kernels = facts["kernels"]
    ops = ["attention", "linear", *(["experts"] if "experts" in kernels else [])]
    off_aiter = [op for op in ops if "aiter" not in kernels[op]]
    assert off_aiter == entry.get("off_aiter", []), facts["kernel_notes"]
