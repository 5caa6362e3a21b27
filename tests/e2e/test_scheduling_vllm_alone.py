"""Our scheduler alone, under vLLM's own model and sampler on a test-only platform."""

import pytest

from atom_plugin.hosts.vllm import SCHEDULER
from tests import vllm_platform
from tests.e2e import scheduling_checks as checks
from tests.e2e.server import Server, refusal
from tests.vllm_platform import patched

BY_FLAG = ({}, ("--scheduler-cls", SCHEDULER))
BY_VARIABLE = ({"ATOM_PLUGIN": "scheduler"}, ())


def options(folder, env, args=()):
    return {
        "model": checks.tiny_checkpoint(folder),
        "activation": None,
        "dtype": "float32",
        "context": 384,
        "chunk": 48,
        "kv_tokens": 512,
        "args": args,
        "env": vllm_platform.environment(folder) | env,
    }


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(BY_FLAG, id="flag"),
        pytest.param(BY_VARIABLE, id="variable", marks=pytest.mark.slow),
    ],
)
def host_server(request, tmp_path_factory):
    env, args = request.param
    env = {"ATOM_STALL_TIMEOUT": "8", **env}
    with Server(**options(tmp_path_factory.mktemp("alone"), env, args)) as server:
        assert server.active["backend"] == server.active["model"] == "host"
        assert server.active["scheduler"] == "AtomScheduler"
        yield server


def test_preemption_changes_no_token(host_server):
    requests = checks.mixed_requests(24)
    pressured = checks.generate_under_pressure(host_server, requests, preemptions=10)
    for request, output in zip(requests, pressured, strict=True):
        assert host_server.generate(**request).tokens == output.tokens


def test_nan_logits_fail_one_request_alone(host_server):
    checks.check_nan_fails_alone(host_server)


def test_frozen_engine_ends_the_server(host_server):
    """The last test on this server."""
    checks.check_losing_the_engine_ends_the_server(host_server, kill=False)


@pytest.mark.slow
def test_rival_scheduler_is_refused(tmp_path):
    rival = "vllm.v1.core.sched.scheduler.Scheduler"
    log = refusal(**options(tmp_path, {"ATOM_PLUGIN": "scheduler"}, ("--scheduler-cls", rival)))
    assert f"the scheduler in use is {rival}" in log


@pytest.mark.slow
@pytest.mark.parametrize("variant, status", [("stock", 0), ("patched", 1)])
def test_exit_status_without_the_plugin(tmp_path, variant, status):
    if variant == "patched":
        patched.copy_into(tmp_path)
    with Server(**options(tmp_path, {})) as server:
        assert not any(name.startswith("atom_") for name in server.metrics())
        server.engine().kill()
        assert server.wait_for_exit() == status
        assert "atom: " not in server.log
