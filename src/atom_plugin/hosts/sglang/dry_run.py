"""Takes `sglang serve` as far as its resolved flags. See hosts/dry_run.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atom_plugin import activation
from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.hosts import dry_run, hand_over
from atom_plugin.hosts.cards import Card
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.kernels.selection import on_gpu

_CHECKED = "a dry run checks the flags as the server does"
PARSE = Seam("sglang.srt.server_args:prepare_server_args", _CHECKED, ("argv",))
PUBLISH = Seam(
    "sglang.srt.runtime_context:publish",
    "a model's limits are read from the published flags",
    ("server_args", "role"),
)
CARD_MEMORY = Seam(
    f"sglang.srt.utils.{'common' if seams.BEFORE_1_0 else 'device'}:get_amdgpu_memory_capacity",
    "it would ask rocminfo about a dry run's card",
)
SEAMS = (
    PARSE,
    PUBLISH,
    CARD_MEMORY,
    Seam("sglang.srt.server_args:ServerArgs.resolve_once", _CHECKED),
    Seam("sglang.srt.server_args:ServerArgs.check_server_args", _CHECKED),
)


def import_host(card: Card | None) -> None:
    from sglang.srt.plugins import load_plugins

    if card:
        HOST.check([CARD_MEMORY])
        CARD_MEMORY.replace(lambda: card.memory >> 20)
    load_plugins()
    HOST.check(SEAMS)


def parse(model: str, words: Sequence[str]) -> dict[str, Any]:
    import msgspec

    return msgspec.structs.asdict(_server_args(model, words))


def configure(model: str, words: Sequence[str]) -> dry_run.Resolved:
    server_args = _server_args(model, words)
    dry_run.do_without_other_files(server_args, server_args.model_path)
    server_args.resolve_once()
    server_args.check_server_args()
    served = seams.MODEL_CONFIG.resolve()(server_args)
    if activation.mode() == "full" and hand_over.is_ours(served.hf_config):
        return _serving(server_args, served)
    resolved = seams.RESOLVED.resolve()(server_args)
    return dry_run.Resolved(served.model_path, served.revision, resolved.tp_size * resolved.pp_size)


def meta_cache(spec: AttentionSpec, blocks: int, block_size: int) -> KVCache:
    from atom_plugin.hosts.sglang.model import kv_pools

    shape = blocks * block_size, spec.kv_heads, spec.head_dim
    buffer = torch.empty(shape, dtype=spec.cache_dtype, device="meta")
    return kv_pools.views(_MetaPool(buffer, block_size), 0, spec, is_transferred=False)


@dataclass(frozen=True)
class _MetaPool:
    buffer: Tensor
    page_size: int
    device = "meta"

    @property
    def size(self) -> int:
        """In tokens, without the first page, which SGLang keeps for padding."""
        return len(self.buffer) - self.page_size

    def get_key_buffer(self, layer: int) -> Tensor:
        return self.buffer

    def get_kv_buffer(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.buffer, torch.empty_like(self.buffer)


def _server_args(model: str, words: Sequence[str]) -> Any:
    return PARSE.resolve()(["--model-path", model, *words])


def _serving(server_args: Any, served: Any) -> dry_run.Serving:
    from atom_plugin.hosts.sglang.model.wrapper import step_limits
    from atom_plugin.hosts.sglang.startup.model_config import fields_of
    from atom_plugin.hosts.sglang.startup.parallelism import parallelism_of
    from atom_plugin.hosts.sglang.startup.speculation import asked_of
    from atom_plugin.hosts.sglang.startup.uses import uses_of

    resolved = seams.RESOLVED.resolve()(server_args)
    PUBLISH.resolve()(server_args, role="tokenizer")
    fields, sizes = fields_of(served.hf_config), parallelism_of(resolved, served.hf_config)
    return dry_run.Serving(
        path=served.model_path,
        revision=served.revision,
        fields=fields,
        dtype=served.dtype,
        kv_dtype=resolved.kv_cache_dtype,
        limits=step_limits(served.context_len),
        ranks=sizes.local_processes,
        parallelism=sizes,
        stage_layers=sizes.stage_layers(served.hf_config, seams.STAGE_LAYERS.resolve()),
        block_size=resolved.page_size,
        memory_fraction=(resolved if on_gpu() else server_args).mem_fraction_static,
        most_kv_tokens=resolved.max_total_tokens,
        lowers_context=True,
        speculation=asked_of(resolved, fields),
        uses=uses_of(resolved, served),
    )
