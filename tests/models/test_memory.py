"""Weights are held once, even while they load."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.e2e.server import SMOLLM
from tests.hosts.quantised_configs import AWQ, GPTQ
from tests.models.test_full_size import FP8, MXFP4, published_shapes
from tests.quantised.test_faults import compressed

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# In a process of its own, which has imported all that a host would have.
_LOAD = """
import json, re, sys, torch
from atom_plugin.contract import Limits, Mesh
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models import config_file, loading
from atom_plugin.weights import files, index

def resident(field):
    return 1024 * int(re.search(rf"{field}:\\s*(\\d+)", open("/proc/self/status").read())[1])

fields, stored = config_file.read_fields(sys.argv[1]), index.index_files(files.locate(sys.argv[1]))
fields |= json.loads(sys.argv[4])
limits, before = Limits(2048, 256, fields["max_position_embeddings"]), resident(sys.argv[2])
model = loading.load_model(
    loading.Source(fields, stored), torch.bfloat16, CpuBackend(), limits, Mesh()
)
size = sum(each.itemsize * each.elements for each in stored.values())
print((resident(sys.argv[3]) - before) / size)
"""


def growth(model, before, after, **fields):
    """As a multiple of the weights, between two fields of /proc/self/status."""
    command = [sys.executable, "-c", _LOAD, model, before, after, json.dumps(fields)]
    return float(subprocess.check_output(command))


def random_fp8(outputs, inputs):
    codes = torch.randint(0x70, (outputs, inputs), dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale_inv": torch.ones(outputs // 128, inputs // 128)}


def random_mxfp4(outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    return {".weight": codes, ".weight_scale": codes[:, : inputs // 32].clone()}


def random_words(rows, columns):
    return torch.randint(2**31, (rows, columns), dtype=torch.int32)


def random_kimi(outputs, inputs):
    scales = torch.ones(outputs, inputs // 32, dtype=torch.bfloat16)
    return {".weight_packed": random_words(outputs, inputs // 8), ".weight_scale": scales}


def random_awq(outputs, inputs):
    return {
        ".qweight": random_words(inputs, outputs // 8),
        ".qzeros": random_words(inputs // 128, outputs // 8),
        ".scales": torch.ones(inputs // 128, outputs, dtype=torch.float16),
    }


def random_gptq(outputs, inputs):
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    codes = {".qweight": random_words(inputs // 8, outputs), ".g_idx": order // 128}
    return random_awq(outputs, inputs) | codes


@pytest.mark.slow
@pytest.mark.parametrize(
    "method, make, most",
    [
        (FP8, random_fp8, 1.1),
        (MXFP4, random_mxfp4, 1.1),
        (compressed(num_bits=4, strategy="group", group_size=32), random_kimi, 1.05),
        (AWQ, random_awq, 1.05),
        (GPTQ | {"sym": False, "desc_act": True}, random_gptq, 1.05),
    ],
    ids=["fp8", "mxfp4", "compressed-tensors", "awq", "gptq"],
)
def test_quantised_weights_stay_so(tmp_path, method, make, most):
    """A GLM-5 of 1.6 billion parameters, nearly all in its experts, as the real one's are."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_hidden_layers": 16}
    sizes |= {"n_routed_experts": 32, "first_k_dense_replace": 0, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128}
    config = transformers.GlmMoeDsaConfig(**sizes, index_n_heads=2, max_position_embeddings=512)
    tensors = {}
    for name, shape in published_shapes(config).items():
        if "experts." in name:
            module = name.removesuffix(".weight")
            tensors |= {module + suffix: part for suffix, part in make(*shape).items()}
        else:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
    save_file(tensors, tmp_path / "model.safetensors")
    config.update({"architectures": ["GlmMoeDsaForCausalLM"], "quantization_config": method})
    config.save_pretrained(tmp_path)
    print(ratio := growth(tmp_path, "RssAnon", "RssAnon"))
    assert 0.95 < ratio <= most


def test_weights_are_held_once():
    """Pages of torch's own code would swamp so small a model, so they are left out."""
    assert 0.95 < growth(SMOLLM, "RssAnon", "RssAnon") <= 1.2


@pytest.mark.slow
def test_the_peak_while_loading_is_little_more():
    assert 0.95 < growth(GRANITE, "VmRSS", "VmHWM") <= 1.2


@pytest.mark.slow
@pytest.mark.parametrize("target, bits", [("ptpc_fp8", 8), ("mxfp4", 4.25)])
def test_quantising_at_load_never_holds_the_16_bit_model(target, bits):
    """The embedding, which stays in 16 bits, is 0.04 of it."""
    online = {"global_quant_config": target}
    print(ratio := growth(GRANITE, "VmRSS", "VmHWM", online_quant_config=online))
    assert bits / 16 < ratio <= bits / 16 + 0.15
