"""The requests that end a stock host, under its own model and sampler on a test-only platform."""

import pytest

from tests import patched_sglang, vllm_platform
from tests.conftest import HOST
from tests.e2e import fatal_requests, scheduling_checks
from tests.e2e.server import Server
from tests.simulation import sglang_platform
from tests.vllm_platform import patched as patched_vllm

PLATFORM, PATCHED = {
    "vllm": (vllm_platform, patched_vllm),
    "sglang": (sglang_platform, patched_sglang),
}[HOST]


@pytest.mark.slow
@pytest.mark.parametrize("cure", ["our scheduler", "the patches"])
def test_either_cure_keeps_the_server_up(tmp_path, cure):
    env = PLATFORM.environment(tmp_path)
    if cure == "the patches":
        PATCHED.copy_into(tmp_path)
    else:
        env["ATOM_PLUGIN"] = "scheduler"
    model = scheduling_checks.tiny_checkpoint(tmp_path)
    options = {"activation": None, "dtype": "float32", "context": 384, "kv_tokens": 512}
    with Server(model=model, env=env, **options) as server:
        assert ("atom: active" in server.log) == (cure == "our scheduler")
        for request in fatal_requests.REQUESTS:
            fatal_requests.check(server, *request)
        if HOST == "sglang":  # The patch ignores an undeclared label, and we refuse it.
            body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
            reply = server.http.post("/generate", json=body | {"custom_labels": {"a": "b"}})
            assert reply.status_code == (200 if cure == "the patches" else 400)
            assert len(server.generate([5, 6], 2).tokens) == 2
