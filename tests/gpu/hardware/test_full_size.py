"""Sizes that neither the interpreter nor the emulator can reach."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead, KVCache
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import attention_check

BF16 = torch.bfloat16
_DEEPSEEK = {"latent": 512, "expanded": ExpandedHead(192, 128)}
SPECS = {
    "Llama": AttentionSpec(32, 8, 128, 128**-0.5, BF16),
    "Llama, FP8": AttentionSpec(32, 8, 128, 128**-0.5, BF16, fp8=True),
    "GPT-OSS": AttentionSpec(64, 8, 64, 0.125, BF16, sliding_window=128),
    "DeepSeek": AttentionSpec(16, 1, 576, 0.07, BF16, **_DEEPSEEK),
    "DeepSeek, sparse": AttentionSpec(16, 1, 576, 0.07, BF16, index_topk=2048, **_DEEPSEEK),
    "its indexer": AttentionSpec(64, 1, 128, 1.0, BF16, latent=0, index_topk=2048, fp8=True),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_cache_past_32_bit_offsets(gpu, spec):
    block = spec.kv_heads, 16, spec.cached_dim
    blocks = 2**32 // torch.Size(block).numel() + 2048
    memory = torch.empty((blocks, *block), dtype=spec.cache_dtype, device=gpu.device)
    backend, cache = TritonBackend(gpu), KVCache.within(memory, spec)
    if spec.is_indexer:
        assert attention_check.indexer(backend.indexer(spec), gpu, spec, cache) <= 1
    else:
        assert attention_check.attention(backend.attention(spec), gpu, spec, None, cache) <= 1
