"""The platform that SGLang runs on when the plugin is active and there is a GPU.

It stays ROCm or CUDA in SGLang's eyes, so SGLang keeps its memory sizing, graphs and groups.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.platforms.rocm import RocmSRTPlatform

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, NAME, seams
from atom_plugin.hosts.sglang.model.defaults import OurDefaults

_StockPlatform: Any = RocmSRTPlatform if torch.version.hip else CudaSRTPlatform
_PAGE_SIZE = 16  # AITER's attention takes nothing smaller

_ATTENTION = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend"
SEAMS = (
    seams.server_field("disable_prefill_cuda_graph"),
    Seam(f"{_ATTENTION}.init_cuda_graph_state", "the graphs' block table is sized there"),
    Seam(
        f"{_ATTENTION}.init_forward_metadata_out_graph",
        "a graph's step is planned there",
        ("forward_batch", "in_capture"),
    ),
)


class AtomGpuPlatform(OurDefaults, _StockPlatform):
    def apply_server_args_defaults(self, server_args: Any) -> None:
        if activation.mode() == "full":
            super().apply_server_args_defaults(server_args)
            server_args.page_size = server_args.page_size or _PAGE_SIZE


def install() -> None:
    from sglang.srt import platforms
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from atom_plugin.hosts.report import require_ours
    from atom_plugin.hosts.sglang.gpu.attention import AtomGpuAttentionBackend

    require_ours("platform", type(platforms.current_platform), AtomGpuPlatform)
    HOST.check(SEAMS)
    register_attention_backend(NAME)(AtomGpuAttentionBackend)
    seams.resolution_hook("handle_cuda_graph_config", _decode_graphs_only)
    AtomGpuPlatform.hooks_installed = True


def _decode_graphs_only(server_args: Any, stock_step: Callable[[Any], None]) -> None:
    stock_step(server_args)
    if seams.RESOLVED.resolve()(server_args).cuda_graph_config.prefill.backend != "disabled":
        raise AtomError("we capture graphs for decoding only: drop --cuda-graph-backend-prefill")
