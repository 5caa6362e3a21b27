"""A server under the hosts' own load generators, and under ten minutes of mixed load."""

import json
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.conftest import HOST
from tests.e2e import scheduling_checks as checks
from tests.e2e.server import LOOPBACK, SMOLLM, Server, launcher, wait_until

pytestmark = pytest.mark.slow

SOAK_SECONDS, CLIENTS = 600, 12
GENERATORS = {
    "vllm": "vllm bench serve --dataset-name random --save-result --result-filename",
    "sglang": "python -m sglang.benchmark.serving --dataset-name random-ids --output-file",
}
KV_IN_USE = {"vllm": "vllm:kv_cache_usage_perc", "sglang": "sglang:num_used_tokens"}[HOST]


def test_the_hosts_load_generator(server, tmp_path):
    program, *arguments = GENERATORS[HOST].split()
    command = [
        server.options.bin / program,
        *arguments,
        tmp_path / "result.json",
        "--model",
        SMOLLM,
    ]
    command += f"--host 127.0.0.1 --port {server.port} --num-prompts 12".split()
    command += ["--random-input-len", "64", "--random-output-len", "16"]
    subprocess.run(command, check=True, env=os.environ | LOOPBACK, cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["completed"] == 12 and result["output_throughput"] > 0


def memory(server):
    return sum(psutil.Process(each.pid).memory_full_info().uss for each in server.processes())


def disconnect_midway(server, request, after):
    body = {"model": SMOLLM, "prompt": request["prompt"], "max_tokens": 64, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body | {"ignore_eos": True}) as reply:
        for _ in zip(range(after), reply.raise_for_status().iter_lines(), strict=False):
            pass


def test_a_soak():
    """Every answer must equal, to the bit, the one that its request got alone."""
    requests = checks.mixed_requests(20)
    for n, request in enumerate(requests[::4]):
        request["prompt"] = checks.prompt(90 * n + 1)
    with Server(context=512, chunk=128, kv_tokens=768) as server:
        assert server.active["model"] == "Llama"
        wanted = [server.generate(**request) for request in requests]
        deadline = time.monotonic() + SOAK_SECONDS

        def client(seed):
            rng, answered = random.Random(seed), 0
            while time.monotonic() < deadline:
                n = rng.randrange(len(requests))
                if rng.random() < 0.25:
                    disconnect_midway(server, requests[n], rng.randrange(60))
                else:
                    assert server.generate(**requests[n]) == wanted[n]
                    answered += 1
            return answered

        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = pool.map(client, range(CLIENTS))
            time.sleep(SOAK_SECONDS / 4)
            warm = memory(server)
            answered = sum(answers)
        wait_until(lambda: server.metrics()[KV_IN_USE] == 0 == server.metrics()[launcher().RUNNING])
        grown, metrics = memory(server) - warm, server.metrics()
        preemptions = metrics[launcher().PREEMPTIONS]
        print(f"{answered} answers, {preemptions:.0f} preemptions, {grown >> 20} MiB more")
        assert preemptions >= 10 and metrics[checks.FAILED] == 0
        assert grown < warm / 50 and server.health() == 200
