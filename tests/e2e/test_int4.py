"""Real weights that GPTQModel has quantised, with act-order and zero points, under the host."""

import pytest
import torch
from safetensors.torch import load_file

from atom_plugin.kernels.cpu.backend import CpuBackend
from tests.e2e.server import Server
from tests.quantised import with_gptqmodel
from tests.quantised.models import divergences
from tests.runner import Runner

pytestmark = pytest.mark.slow


def test_it_is_the_model_that_gptqmodel_made():
    folder = with_gptqmodel.real_weights()
    record = load_file(folder / "oracle.record")
    prompt, runner = record["prompt"].tolist(), Runner(folder, CpuBackend(), torch.bfloat16)
    wanted, unquantised, found = (
        each.log_softmax(-1)
        for each in (record["wanted"], record["unquantised"], runner.logits(prompt))
    )
    errors = divergences(wanted, found).mean(), divergences(unquantised, wanted).mean()
    print("KL of ours from GPTQModel's, and of that from the 16-bit model:", errors)
    assert errors[0] < errors[1] / 50 and errors[1] < 0.5

    ((tokens, logprobs),) = runner.greedy([prompt], lambda tokens: len(tokens) == 20)
    with Server(model=str(folder), args=["--quantization", "gptq_marlin"]) as server:
        assert (server.active["model"], server.active["weights"]) == ("Llama", "int4")
        miss, hit = (server.generate(prompt, 20) for _ in range(2))
    assert "--quantization gptq_marlin has no effect" in server.log
    assert miss == hit and hit.cached_tokens
    assert (hit.tokens, hit.logprobs) == (tokens, logprobs)
