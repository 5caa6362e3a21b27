"""Our Llama against transformers', with no host."""

import json

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from tests import oracle
from tests.e2e.server import SMOLLM
from tests.kernels.backends import CPU_TIERS, cpu_backend
from tests.models.families import TOKENS
from tests.runner import Runner


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **fields}}


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 48, "num_key_value_heads": 6},
    "one kv head": {"num_key_value_heads": 1},
    "sharded": {"shard_size": "50kB"},
    "linear": rope("linear", factor=4.0),
    "dynamic": rope("dynamic", factor=4.0),
    "llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    "yarn": rope("yarn", **STRETCHED),
    "tuned yarn": rope("yarn", mscale=1.0, mscale_all_dim=0.7, truncate=False, **STRETCHED),
    "longrope": rope("longrope", short_factor=[1.5] * 6, long_factor=[1.5] * 6, **STRETCHED),
}


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("variant", VARIANTS)
def test_fp32_logits(small_llama, variant, backend):
    folder = small_llama(**VARIANTS[variant])
    found = Runner(folder, backend(), torch.float32).logits(TOKENS, chunk=70)
    torch.testing.assert_close(found, oracle.logits(oracle.load(folder), TOKENS), atol=1e-4, rtol=0)


def test_the_old_spelling_of_rope(small_llama):
    folder = small_llama(**VARIANTS["linear"])
    wanted = Runner(folder, CpuBackend(), torch.float32).logits(TOKENS)
    fields = json.loads((folder / "config.json").read_text())
    del fields["rope_parameters"]
    fields |= {"rope_theta": 5000, "rope_scaling": {"type": "linear", "factor": 4}}
    fields["torch_dtype"] = fields.pop("dtype")
    (folder / "config.json").write_text(json.dumps(fields))
    for given in (fields, None):  # as it is, and as transformers reads it
        runner = Runner(folder, CpuBackend(), torch.float32, fields=given)
        assert torch.equal(runner.logits(TOKENS), wanted)


@pytest.fixture(scope="module")
def real_text():
    """Tokens, and a function giving the mean KL of their logits from fp32 transformers'."""
    tokens = [token for prompt in oracle.prompts(SMOLLM) for token in prompt]
    wanted = oracle.logits(oracle.load(SMOLLM), tokens).double().log_softmax(-1)

    def divergence(logits):
        return float((wanted.exp() * (wanted - logits.double().log_softmax(-1))).sum(-1).mean())

    return tokens, divergence


@pytest.mark.parametrize(
    "dtype, tiers",
    [(torch.bfloat16, CPU_TIERS), (torch.float16, CPU_TIERS[:1])],
    ids=["bf16", "fp16"],
)
def test_16_bits_lose_little_more_than_in_transformers(real_text, dtype, tiers):
    tokens, divergence = real_text
    allowed = 1.5 * divergence(oracle.logits(oracle.load(SMOLLM, dtype), tokens))
    for isa in tiers:
        ours = divergence(Runner(SMOLLM, cpu_backend(isa), dtype).logits(tokens))
        print(f"{dtype} {isa}: KL {ours:.2e}, transformers {allowed / 1.5:.2e}")
        assert 0 < ours <= allowed
