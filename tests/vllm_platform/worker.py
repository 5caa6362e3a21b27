"""Paged attention in plain torch, a request at a time, and the ops that the CUDA wheel lacks."""

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from atom_plugin.hosts.vllm.cpu import runner_ops


def gumbel_sample(logits, requests, temperatures, seeds, positions, apply_temperature, *_):
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := temperatures[request].item():
            seed = hash((seeds[request].item(), positions[row].item()))
            noise = torch.rand(logits.shape[1], generator=torch.Generator().manual_seed(seed))
            scaled = logits[row] / (temperature if apply_temperature else 1)
            tokens[row] = (scaled - (-noise.log()).log()).argmax()
    return tokens


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        runner_ops.install()
        _cpu_ops.gumbel_sample_cpu = gumbel_sample
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
        super().__init__(*args, **kwargs)


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float32,)

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls):
        return (KVCacheLayout.LBHNC,)


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(AttentionImpl):
    """The cache is [blocks, kv_heads, block_size, keys then values]."""

    def __init__(self, num_heads, head_size, scale, *args, **kwargs):
        self.scale = scale

    def do_kv_cache_update(self, layer, key, value, kv_cache, slots):
        size = kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[: len(slots)]

    def forward(self, layer, query, key, value, kv_cache, step, output, **_):
        if step is None:
            return output.zero_()
        starts, size = step.query_start_loc.tolist(), kv_cache.shape[2]
        for row, length in enumerate(step.seq_lens[: step.num_reqs].tolist()):
            start, end, positions = starts[row], starts[row + 1], torch.arange(length)
            cached = kv_cache[step.block_table_tensor[row, positions // size], :, positions % size]
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1),
                *cached.transpose(0, 1).chunk(2, -1),
                attn_mask=positions <= positions[length - (end - start) :, None],
                scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output
