"""What `ci/benchmark` works out, apart from the measuring."""

import sys

import pytest

from ci.bench import limits, serving
from ci.bench.contenders import Contender
from ci.bench.workloads import DECODE, ONE, PROMPT, SIXTEEN

SMOLLM = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
}


def test_the_costs_count_every_matrix():
    costs, norms = limits.Costs.of(SMOLLM), 61 * 576
    assert costs.layer_weights + costs.head_weights + norms == 134_515_008


@pytest.mark.parametrize(
    "workload, wanted",
    [
        (DECODE, 18e9 / 269e6),  # the bandwidth over the weights
        (PROMPT, 227e9 / (212e6 + 18e6)),  # the peak over a token's products and attention
        (ONE, 63),
        (SIXTEEN, 193),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_the_limit_on_a_skylake(workload, wanted):
    skylake = limits.Machine(bandwidth=18, float_peak=227, int8_peak=0)
    assert limits.Costs.of(SMOLLM).best_score(skylake, workload) == pytest.approx(wanted, rel=0.02)


def test_each_of_ours_is_set_against_the_best_in_each_workload(capsys):
    speeds = {
        ("near", "a"): (10, 50),
        ("near", "b"): (20, 40),
        ("far", ""): (5, 100),
        ("plain", ""): (15, 75),
        ("narrow", ""): (30, 150),
    }
    candidates, scores = [], {(serving.LIMIT, DECODE): 40}
    for (family, variant), (decode, prompt) in speeds.items():
        each = Contender(family, variant, ["--plugin"] if family in ("plain", "narrow") else [])
        each.start_seconds = each.idle_bytes = 0
        candidates.append(each)
        scores |= {(each.name, DECODE): decode, (each.name, PROMPT): prompt}
    serving.report(candidates, [DECODE, PROMPT], scores, baseline="plain")
    assert [line for line in capsys.readouterr().out.splitlines() if "narrow /" in line] == [
        "| narrow / near | 1.50 | 3.00 |",
        "| narrow / far | 6.00 | 1.50 |",
        "| narrow / best peer | 1.50 | 1.50 |",
        "| narrow / the machine's limit | 0.75 |  |",
        "| narrow / plain | 2.00 | 2.00 |",
    ]


def test_a_peer_whose_plugin_failed_does_not_race(tmp_path):
    (tmp_path / "health").touch()
    script = f'exec {sys.executable} -m http.server --directory {tmp_path} --bind "$2" "$4"'
    stock = Contender("peer", "", ["sh", "-c", script, "sh"], active_lines=("peer: active",))
    with pytest.raises(SystemExit, match="no 'peer: active' in its log"), stock.serving():
        pass
