"""The scheduler on a real server, under either host."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.e2e import scheduling_checks as checks
from tests.e2e.server import Server


@pytest.mark.parametrize(
    "count, preemptions", [(20, 8), pytest.param(64, 50, marks=pytest.mark.slow)]
)
def test_preemption_changes_no_bit(server, pressured_server, count, preemptions):
    requests = checks.mixed_requests(count)
    pressured = checks.generate_under_pressure(pressured_server, requests, preemptions)
    zeroed = server.metrics()[checks.ZEROED]
    assert pressured == server.generate_together(requests)
    assert server.metrics()[checks.ZEROED] == zeroed


def test_steady_decode_changes_no_token(pressured_server):
    checks.check_steady_decode_changes_no_token(pressured_server)


def test_penalties_count_the_token_in_flight(server):
    checks.check_penalties_count_every_token(server)


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    model = checks.tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    with Server(model=model, context=34_000, chunk=16_384, kv_tokens=40_000) as server:
        assert server.active["model"] == "Llama"
        assert server.active["scheduler"] == "AtomScheduler"
        yield server


@pytest.mark.slow
def test_nan_logits_fail_one_request_alone(tiny_server):
    checks.check_nan_fails_alone(tiny_server)


@pytest.mark.slow
def test_long_prompt_sent_again(tiny_server):
    prompt, statuses = checks.prompt(33_588), set()
    with ThreadPoolExecutor() as pool:
        both = pool.submit(lambda: [tiny_server.generate(prompt, 8) for _ in range(2)])
        while wait([both], timeout=0.5).not_done:
            statuses.add(tiny_server.health())
    first, again = both.result()

    assert (first.cached_tokens, again.cached_tokens) == (0, 33_584)
    assert again == first and len(again.tokens) == 8
    assert statuses == {200} and tiny_server.health() == 200
    assert tiny_server.metrics()[checks.BACKFILLED] == 0
