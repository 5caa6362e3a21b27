"""Every family against transformers, with no host."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.registry import ARCHITECTURES
from tests import oracle
from tests.kernels.backends import CPU_TIERS, cpu_backend
from tests.models.families import FAMILIES, HYBRIDS, TOKENS, save
from tests.models.test_checkpoint import rewrite
from tests.runner import Runner

each_family = pytest.mark.parametrize("family", FAMILIES)
# The tokens are past the trained length, where transformers takes the long factors too.
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1, 2, 3, 4, 5, 6]}
VARIANTS = [
    *((family, {"as_published": False}) for family in ("mixtral", "qwen3_moe", "granitemoe")),
    ("glm4_moe", {"as_published": False, "norm_topk_prob": False, "use_qk_norm": False}),
    ("glm4_moe", {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "shard_size": "50kB"}),
    ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy", "attention_bias": True}),
    ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "as_published": False}),
    ("deepseek_v3", {"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSSF", "mlp_layer_types": ["sparse", "dense"] * 2}),
    ("glm_moe_dsa", {"rms_norm_eps": 0.1}),
    ("minimax_m2", {"as_published": False}),
    ("qwen3_next", {"as_published": False, "norm_topk_prob": False, "attention_bias": True}),
    ("qwen3_5_text", {"layer_types": None, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 4}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "mlp_only_layers": []}),
]


def check(folder, found):
    torch.testing.assert_close(found, oracle.logits(oracle.load(folder), TOKENS), atol=1e-4, rtol=0)


def test_every_architecture_is_tested():
    assert {name.partition(":")[2] for name in ARCHITECTURES.values()} == {
        name for name, _ in FAMILIES.values()
    }


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("family, fields", [*((each, {}) for each in FAMILIES), *VARIANTS])
def test_fp32_logits(tmp_path, family, fields, backend):
    runner = Runner(save(tmp_path, family, **fields), backend(), torch.float32)
    assert type(runner.model.family).__name__ == FAMILIES[family][0]
    check(tmp_path, runner.logits(TOKENS, chunk=70))


@each_family
def test_the_config_as_transformers_4_spelt_it(tmp_path, family):
    wanted = Runner(save(tmp_path, family), CpuBackend(), torch.float32).logits(TOKENS)
    fields = json.loads((tmp_path / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    spellings = [fields, None]  # as it is, and as transformers 5 reads it
    if family == "gemma3_text":  # A host always hands us its second table as the latter does.
        fields["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope, spellings = rope["full_attention"], [None]
    fields |= {name: rope.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    fields["torch_dtype"] = fields.pop("dtype")
    if family == "qwen3_moe":
        fields["num_experts"] = fields.pop("num_local_experts")
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in fields.items() if v is not None})
    )
    for given in spellings:
        runner = Runner(tmp_path, CpuBackend(), torch.float32, fields=given)
        assert torch.equal(runner.logits(TOKENS), wanted)


@each_family
def test_bf16_logits_ignore_chunks_and_neighbours(tmp_path, family):
    save(tmp_path, family)
    for isa in CPU_TIERS:
        runner = Runner(tmp_path, cpu_backend(isa), torch.bfloat16)
        wanted = runner.logits(TOKENS)  # too long to be replayed, unlike the steps below
        for chunk in (1, 2, 7, 33, 128):
            assert torch.equal(runner.logits(TOKENS, chunk), wanted)
        runner.reset()
        first = runner.step([TOKENS[:3], TOKENS[:131], TOKENS[::-1]])[1]
        rest = runner.step([TOKENS[:1], TOKENS[131:], TOKENS[:60]])[1]
        assert torch.equal(torch.cat([first, rest]), wanted)


class ThreadRanks(TensorParallelGroup):
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def all_reduce(self, x):
        return x.copy_(sum(self._exchange(x)))

    def all_gather(self, x):
        return torch.cat(self._exchange(x), dim=1)

    def _exchange(self, x):
        self._parts[self.rank] = x.clone()
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts


def thread_group(size):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    return [ThreadRanks(rank, parts, barrier) for rank in range(size)]


def sharded_logits(folder, size, tokens):
    """The last rank's first attention, and the logits that every rank must agree on."""
    ranks = thread_group(size)
    runners = [Runner(folder, CpuBackend(), torch.float32, ranks=each) for each in ranks]
    with ThreadPoolExecutor(size) as pool:
        # The first chunk is run op by op, and the second is recorded.
        first, *others = pool.map(lambda runner: runner.logits(tokens, chunk=130), runners)
    assert all(torch.equal(first, each) for each in others)
    return runners[-1].model.state["model.layers.0.self_attn"].spec, first


@each_family
@pytest.mark.parametrize("size", [2, 4, 8])
def test_sharded_logits(tmp_path, family, size):
    """With 4 KV heads, 8 ranks have to share them. No other size divides evenly."""
    latent = "kv_lora_rank" in FAMILIES[family][1]
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8 if latent else 4}
    if family in HYBRIDS:
        heads |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
    save(tmp_path, family, hidden_size=96, **heads)
    spec, logits = sharded_logits(tmp_path, size, TOKENS)
    assert spec.kv_heads == (1 if latent else max(4 // size, 1))
    check(tmp_path, logits)


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    wanted = Runner(save(tmp_path, "deepseek_v3"), CpuBackend(), torch.float32).logits(TOKENS)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    assert torch.equal(Runner(tmp_path, CpuBackend(), torch.float32).logits(TOKENS), wanted)


def test_a_size_that_cannot_be_split(tmp_path):
    with pytest.raises(AtomError, match=r"6 attention heads with 2 KV .* 3 ranks.* can: 1, 2, 6$"):
        Runner(save(tmp_path, "llama"), CpuBackend(), torch.float32, ranks=ThreadRanks(0, "abc", 0))


def test_layers_for_multi_token_prediction_are_skipped(tmp_path):
    save(tmp_path, "glm4_moe")
    fields = read_fields(str(tmp_path)) | {"num_nextn_predict_layers": 1}
    rewrite(tmp_path, {"model.layers.3.eh_proj.weight": torch.zeros(1)})
    assert Runner(tmp_path, CpuBackend(), torch.float32, fields=fields).logits([1]).isfinite().all()
    rewrite(tmp_path, {"model.layers.4.eh_proj.weight": torch.zeros(1)})
    with pytest.raises(AtomError, match=r"does not explain: model\.layers\.4"):
        Runner(tmp_path, CpuBackend(), torch.float32, fields=fields)


@pytest.mark.parametrize(
    "family, fields, cause",
    [
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 4}, "'linear_attention'"),
        ("mixtral", {"num_experts_per_tok": 8}, "num_experts_per_tok=8"),
        ("mixtral", {"num_local_experts": 8}, r"gate.weight has shape \[7, 72\]"),
        ("glm4_moe", {"n_group": 5}, "n_group=5"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        (
            "glm_moe_dsa",
            {"indexer_types": ["shared"] * 4, "index_topk_freq": 1},
            "first layer has no indexer",
        ),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, r"indexer_types\[1\]=None"),
    ],
)
def test_an_option_that_we_do_not_implement(tmp_path, family, fields, cause):
    fields = read_fields(str(save(tmp_path, family))) | fields
    with pytest.raises(AtomError, match=cause):
        Runner(tmp_path, CpuBackend(), torch.float32, fields=fields)
