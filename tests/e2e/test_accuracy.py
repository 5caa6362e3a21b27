"""The tokens that come over HTTP are the right ones."""

import signal

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from tests import oracle
from tests.e2e.scheduling_checks import check_losing_the_engine_ends_the_server
from tests.e2e.server import GPT2, SMOLLM, Output, Server, launcher
from tests.runner import Runner


def check_against_transformers(server, tokens=32):
    model = oracle.load(server.options.model)
    prompts = oracle.prompts(server.options.model)
    outputs = server.generate_together([{"prompt": p, "max_tokens": tokens} for p in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.tokens) == tokens
        oracle.check_greedy(model, prompt, output.tokens, output.logprobs)

    prompt = prompts[-1]
    wanted = oracle.logits(model, prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    found = torch.tensor(launcher().prompt_logprobs(server, prompt))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_fp32_equals_transformers_and_a_killed_engine_ends_the_server(fp32_server):
    """Two checks in one, since the second would cost a server of its own."""
    check_against_transformers(fp32_server)
    check_losing_the_engine_ends_the_server(fp32_server, kill=True)


def test_a_fallback_gets_one_warning_and_a_killed_server_leaves_no_engine(fallback_server):
    assert fallback_server.options.model == GPT2
    check_against_transformers(fallback_server)
    assert fallback_server.log.count("atom: we have no GPT2LMHeadModel") == 1
    fallback_server.process.kill()
    assert fallback_server.wait_for_exit() == -signal.SIGKILL


def test_bf16_equals_the_model_with_no_host(server):
    """So the hosts agree with each other, and with what tests/models shows of the model."""
    runner = Runner(SMOLLM, CpuBackend(), torch.bfloat16)
    for prompt in oracle.prompts(SMOLLM):
        (alone,) = runner.greedy([prompt], done=lambda tokens: len(tokens) == 32)
        assert server.generate(prompt, 32) == Output(*alone)


@pytest.mark.slow
def test_the_reference_back_end_serves():
    with Server(dtype="float32", env={"ATOM_BACKEND": "reference"}) as server:
        assert (server.active["backend"], server.active["model"]) == ("reference", "Llama")
        check_against_transformers(server, tokens=8)
