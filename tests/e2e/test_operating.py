"""What an operator sees of a server, from its first log lines to its end."""

import signal

import pytest

from atom_plugin import machine
from tests.e2e.scheduling_checks import prompt
from tests.e2e.server import Server, wait_until
from tests.models.families import save

MISLEADING = ("Traceback", "disabled by user settings", "degraded performance", "has no effect")


def test_the_active_line_says_what_is_served(server):
    assert list(server.active.items())[-10:] == [
        ("dtype", "bfloat16"),
        ("weights", "bfloat16"),
        ("kv_dtype", "bfloat16"),
        ("ranks", "1"),
        ("threads", str(machine.usable_cores())),
        ("speculation", "none"),
        *((division, "1") for division in ("stages", "replicas", "expert_ranks", "nodes")),
    ]


def test_start_up_logs_nothing_that_misleads(server, pressured_server):
    start_up = server.log.partition("atom: active")[0]
    assert [text for text in MISLEADING if text in start_up] == []
    assert start_up.count("have no effect: is_llama_config, rope_interleaved") == 1
    assert "the KV cache may take" not in pressured_server.log


@pytest.mark.ends_server
def test_sigterm_drains_and_ends_every_process(server):
    assert len(server.processes()) > 1
    request = {"model": server.options.model, "prompt": prompt(4), "max_tokens": 60}
    stream = server.client.completions.create(
        **request, stream=True, temperature=0, extra_body={"ignore_eos": True}
    )
    next(stream)
    engine = server.engine()
    engine.suspend()  # so that the drain lasts as long as we need
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.health() != 200)
    assert server.health() == 503
    assert server.http.post("/v1/completions", json=request, timeout=60).status_code == 503
    engine.resume()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    server.wait_for_exit()
    assert server.health() is None


@pytest.mark.slow
def test_quantised_ranks_are_announced_and_do_not_outlive_the_server(tmp_path):
    flags = ("--quantization", "atom_int8", "--kv-cache-dtype", "fp8")
    model = str(save(tmp_path, "llama"))
    with Server(model=model, ranks=2, dtype="float16", args=flags) as server:
        wanted = {"dtype": "float16", "weights": "int8", "kv_dtype": "fp8", "ranks": "2"}
        assert wanted.items() <= server.active.items()
        server.process.kill()
        assert server.wait_for_exit() == -signal.SIGKILL
