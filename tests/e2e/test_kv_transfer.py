"""Prefill on one server and decode on another, through the host's own connectors."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import HOST
from tests.e2e.scale_out_checks import PROMPTS, STALL_TIMEOUT, plain_run, small_server
from tests.e2e.scheduling_checks import mixed_requests, prompt, until_preempted
from tests.e2e.server import launcher
from tests.models.families import save

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("is_private")]
GREEDY = {"temperature": 0}


@contextlib.contextmanager
def server_pair(folder, connector, **options):
    with contextlib.ExitStack() as stack:
        pair = [
            small_server(folder, **launcher().transfer_options(connector, role, folder), **options)
            for role in ("prefill", "decode")
        ]
        for server in pair:
            stack.callback(server.kill)
        yield [stack.enter_context(server) for server in pair]


def generate_apart(pair, prompt, max_tokens, between=lambda: None, **sampling):
    return launcher().generate_apart(*pair, prompt, max_tokens, GREEDY | sampling, between)


def check_plain_bits(pair):
    outputs = [generate_apart(pair, each, 20) for each in PROMPTS]
    assert [(x.tokens, x.logprobs) for x in outputs] == plain_run(pair[0].options.model)
    launcher().check_kv_was_transferred(pair[1])


@pytest.mark.parametrize("family", ["gpt_oss", "glm_moe_dsa"])
def test_over_the_network(tmp_path, family):
    """One has several KV heads and windows, and the other latents and indexers' keys."""
    save(tmp_path, family, vocab_size=2003)
    with server_pair(tmp_path, launcher().NETWORK_CONNECTOR) as pair:
        prefill, decode = pair
        check_plain_bits(pair)

        requests = mixed_requests(16)
        with ThreadPoolExecutor(len(requests)) as pool:
            crowded = until_preempted(
                decode, lambda: list(pool.map(lambda each: generate_apart(pair, **each), requests))
            )
        assert crowded == [generate_apart(pair, **each) for each in requests]

        def lose_prefill_server():
            for process in prefill.processes():
                (process.kill if family == "gpt_oss" else process.suspend)()

        began = time.monotonic()
        with pytest.raises(httpx.HTTPStatusError) as error:
            generate_apart(pair, prompt(100), 5, between=lose_prefill_server)
        assert error.value.response.status_code >= 500
        assert time.monotonic() - began < 2 * STALL_TIMEOUT
        assert decode.health() == 200  # It may have other prefill servers.


def test_a_misdirected_request_fails_alone(tmp_path):
    save(tmp_path, "llama", vocab_size=2003)
    with server_pair(tmp_path, launcher().NETWORK_CONNECTOR) as pair:
        (prefill, decode), tokens = pair, prompt(100)
        for misdirection in launcher().misdirections(prefill, tokens):
            with pytest.raises(httpx.HTTPStatusError):
                launcher().send_misdirected(decode, tokens, misdirection)
            assert decode.health() == 200, f"{misdirection}\n{decode.log[-4000:]}"
        check_plain_bits(pair)


if HOST == "vllm":

    def test_through_files_that_are_saved_layer_by_layer(tmp_path):
        save(tmp_path, "glm_moe_dsa", vocab_size=2003)
        with server_pair(tmp_path, "ExampleConnector", chunk=None) as pair:
            check_plain_bits(pair)
