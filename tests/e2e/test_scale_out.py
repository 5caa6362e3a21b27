"""Replicas, experts, stages and nodes under the host. Each test ends by breaking its server."""

import os

import pytest
import torch

from atom_plugin.weights.hub import folder_with
from tests import oracle
from tests.e2e import scale_out_checks, scheduling_checks, speculation_checks
from tests.e2e.network import two_nodes
from tests.e2e.scale_out_checks import check_plain_bits, small_server
from tests.e2e.scheduling_checks import check_losing_the_engine_ends_the_server, prompt
from tests.e2e.server import Server, free_port, launcher
from tests.e2e.test_families import check_against_transformers
from tests.models.families import save
from tests.speculation import heads

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("is_private")]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def granite():
    return str(folder_with(GRANITE, ["*.json", "*.txt", "*.safetensors"]))


def check_cores_are_divided(server):
    first, second = (set(each.cpu_affinity()) for each in server.ranks())
    assert not first & second and first | second == os.sched_getaffinity(0)


def check_counters_cover(server, replica):
    before = server.metrics()[scheduling_checks.ZEROED]
    requests = [each | {"replica": replica} for each in scheduling_checks.mixed_requests(16)]
    scheduling_checks.generate_under_pressure(server, requests, preemptions=1)
    assert server.metrics()[scheduling_checks.ZEROED] > before


@pytest.mark.parametrize("kill", [False, True])
def test_replicas(tmp_path, kill):
    save(tmp_path, "granitemoe", vocab_size=2003)
    with small_server(tmp_path, replicas=2) as server:
        assert (server.active["model"], server.active["replicas"]) == ("GraniteMoe", "2")
        check_cores_are_divided(server)
        for replica in (0, 1):
            check_plain_bits(server, replica=replica)
            check_counters_cover(server, replica)
        unseeded = [server.generate(prompt(5), 20, temperature=2, replica=i) for i in (0, 1)]
        assert unseeded[0].tokens != unseeded[1].tokens
        with scale_out_checks.busy(server, replica=0):  # which must not hide the other's stall
            check_losing_the_engine_ends_the_server(server, kill, replica=1)


@pytest.mark.parametrize(
    "family, kill", [("glm_moe_dsa", True), ("gemma3_text", False), ("gpt_oss", True)]
)
def test_stages(tmp_path, family, kill):
    """The cut falls before a reused selection, between tied tables, and among windows."""
    # SGLang needs a window in each stage.
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    save(tmp_path, family, vocab_size=2003, **layers if family == "gemma3_text" else {})
    with small_server(tmp_path, stages=2) as server:
        assert server.active["stages"] == "2"
        check_cores_are_divided(server)
        check_plain_bits(server)
        scale_out_checks.check_preemption_changes_nothing(server)
        check_losing_the_engine_ends_the_server(server, kill)


def test_stages_of_expert_ranks(tmp_path):
    save(tmp_path, "glm_moe_dsa", vocab_size=2003)
    with small_server(tmp_path, dtype="float32", stages=2, ranks=2, deals_experts=True) as server:
        assert (server.active["stages"], server.active["expert_ranks"]) == ("2", "2")
        check_against_transformers(server, "glm_moe_dsa")


def test_expert_ranks_with_drafts_and_quantised_weights(tmp_path):
    target = heads.save_target(tmp_path, "glm_moe_dsa", vocab_size=2003)
    heads.Mtp(target).randomise().save(tmp_path)
    args = "--quantization", "atom_int8", *speculation_checks.flags("mtp", drafts=2)
    options = {"args": args, "env": speculation_checks.ALWAYS_DRAFT}
    with small_server(tmp_path, ranks=2, deals_experts=True, **options) as server:
        assert (server.active["expert_ranks"], server.active["speculation"]) == ("2", "mtp")
        requests = scheduling_checks.mixed_requests(16)
        assert server.generate_together(requests) == [server.generate(**x) for x in requests]


@pytest.mark.parametrize("ranks, kill", [(1, False), (2, True)])
def test_replicas_that_share_experts(tmp_path, ranks, kill):
    save(tmp_path, "glm_moe_dsa", vocab_size=2003)
    options = {"dtype": "float32", "replicas": 2, "ranks": ranks, "deals_experts": True}
    with small_server(tmp_path, **options) as server:
        assert server.active["expert_ranks"] == str(2 * ranks)
        check_against_transformers(server, "glm_moe_dsa")
        scale_out_checks.check_preemption_changes_nothing(server)  # Alone, one replica is idle.
        check_losing_the_engine_ends_the_server(server, kill, replica=1)


def test_real_weights_across_replicas(granite):
    prompts = [prompt(9), prompt(30), prompt(17)]
    with Server(
        model=granite, dtype="float32", context=512, replicas=2, deals_experts=True
    ) as server:
        assert (server.active["model"], server.active["expert_ranks"]) == ("GraniteMoe", "2")
        outputs = server.generate_together([{"prompt": x, "max_tokens": 8} for x in prompts])
        assert server.generate(prompts[1], 8) == outputs[1]
    model = oracle.load(granite)
    for each, output in zip(prompts, outputs, strict=True):
        oracle.check_greedy(model, each, output.tokens, output.logprobs)


@pytest.mark.parametrize(
    "division, fault",
    [
        ({"ranks": 2}, "cut"),
        ({"stages": 2}, "kill"),
        ({"replicas": 2, "deals_experts": True}, "freeze"),
    ],
    ids=str,
)
def test_two_nodes(tmp_path, is_private, division, fault):
    save(tmp_path, "glm_moe_dsa", vocab_size=2003)
    with two_nodes(is_private) as nodes:
        meeting = nodes[0].address, free_port()

        def start(rank):
            node, args = nodes[rank], launcher().node_args(rank, *meeting)
            options = {
                "prefix": node.prefix,
                "env": node.env,
                "args": args,
                "is_follower": rank > 0,
            }
            return small_server(tmp_path, dtype="float32", **division, **options)

        with start(1) as far, start(0) as near:
            assert near.active["nodes"] == far.active["nodes"] == "2"
            assert "through shared memory" not in near.log
            check_against_transformers(near, "glm_moe_dsa")
            if "stages" in division:
                check_plain_bits(near, dtype=torch.float32)

            def break_it():
                if fault == "cut" and is_private:
                    return nodes[0].run(f"ip link set {nodes[0].interface} down")
                for process in far.processes():
                    (process.kill if fault == "kill" else process.suspend)()

            scheduling_checks.check_a_fault_ends_the_server(near, break_it)
            for process in far.processes():
                process.resume()
            assert far.wait_for_exit() != 0
            if fault == "cut" and is_private:  # and not minutes later, by a limit of the host's
                assert "atom: node 0 has ended or is silent" in far.log
