"""What a server that is divided in any way must do, under either host."""

import contextlib
import threading

import httpx
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from tests.e2e.scheduling_checks import BACKFILLED, FAILED, mixed_requests, prompt, until_preempted
from tests.e2e.server import Server
from tests.runner import Runner

STALL_TIMEOUT = 15
PROMPTS = [prompt(length) for length in (3, 70, 131)]


def small_server(folder, env=(), **options):
    """With small chunks, a small cache and a short stall timeout."""
    defaults = {"dtype": "bfloat16", "context": 384, "chunk": 48, "kv_tokens": 640}
    env = {"ATOM_STALL_TIMEOUT": str(STALL_TIMEOUT), **dict(env)}
    return Server(model=str(folder), env=env, **defaults | options)


def plain_run(folder, dtype=torch.bfloat16):
    """Tokens and logprobs from the whole model, in one process."""
    return Runner(folder, CpuBackend(), dtype).greedy(PROMPTS, lambda tokens: len(tokens) == 20)


def check_plain_bits(server, dtype=torch.bfloat16, **routing):
    outputs = server.generate_together(
        [{"prompt": x, "max_tokens": 20, **routing} for x in PROMPTS]
    )
    assert [(x.tokens, x.logprobs) for x in outputs] == plain_run(server.options.model, dtype)


def check_preemption_changes_nothing(server):
    requests = mixed_requests(32)
    crowded = until_preempted(server, server.generate_together, requests)
    assert crowded[:10] == [server.generate(**request) for request in requests[:10]]
    assert server.metrics()[BACKFILLED] == server.metrics()[FAILED] == 0


@contextlib.contextmanager
def busy(server, replica):
    """That replica is given work until the server has gone."""

    def ask():
        with contextlib.suppress(httpx.HTTPError):
            while True:
                server.generate(prompt(5), 30, replica=replica)

    client = threading.Thread(target=ask, daemon=True)
    client.start()
    yield
    client.join()
