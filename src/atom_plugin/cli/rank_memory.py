"""How a rank's memory would be divided, by the host's flags."""

import torch

from atom_plugin import machine
from atom_plugin.cli.diagnosis import Report, gib
from atom_plugin.cli.meta_model import MetaRank
from atom_plugin.contract import AttentionSpec, Limits
from atom_plugin.hosts import kv_memory
from atom_plugin.hosts.dry_run import Serving
from atom_plugin.kernels.selection import on_gpu

_MORE_MEMORY = (
    "use more ranks or smaller weights, or raise --gpu-memory-utilization (vLLM) or"
    " --mem-fraction-static (SGLang)"
)


def capacity(ranks: int) -> int:
    if on_gpu():
        return torch.cuda.get_device_properties(0).total_memory
    return machine.free_memory() // ranks


def examine(report: Report, serving: Serving, rank: MetaRank) -> int:
    """Returns the tokens that the KV cache holds. The host's own use of memory is not known."""
    total, held = capacity(serving.ranks), rank.weight_bytes + rank.buffer_bytes
    token_bytes = sum(spec.bytes_per_token for spec in rank.specs)
    kv_bytes = _kv_bytes(serving, total, held, token_bytes)
    tokens = kv_bytes // token_bytes // serving.block_size * serving.block_size
    report.facts["memory_per_rank"] = {
        "total_gib": gib(total),
        "weights_gib": gib(rank.weight_bytes),
        "buffers_gib": gib(rank.buffer_bytes),
        "kv_gib": gib(kv_bytes),
        "kv_bytes_per_token": token_bytes,
        "kv_tokens": tokens,
    }
    if rank.recurrent_bytes:
        report.facts["memory_per_rank"]["state_bytes_per_request"] = rank.recurrent_bytes
    one_request = rank.recurrent_bytes + sum(_one_request(x, serving.limits) for x in rank.specs)
    taken = f"its weights and buffers take {gib(held)} GiB on each of {serving.ranks} ranks"
    if kv_bytes == 0 or held > total:
        allowed = gib(total * (serving.memory_fraction or 1))
        report.error(f"the model does not fit: {taken}, of {allowed} GiB allowed", _MORE_MEMORY)
    elif held + kv_bytes > total:
        cause = f"a KV cache of {gib(kv_bytes)} GiB does not fit: {taken}, of {gib(total)} GiB"
        report.error(cause, "lower --kv-cache-memory-bytes or --num-gpu-blocks-override")
    elif one_request > kv_bytes:
        cause = (
            f"a request of {serving.limits.context} tokens does not fit the KV cache of {tokens}"
        )
        fix = f"lower --max-model-len (vLLM) or --context-length (SGLang), or {_MORE_MEMORY}"
        if serving.lowers_context:
            report.warn(f"{cause}, so start-up will lower the limit", fix)
        else:
            report.error(cause, fix)
    return tokens


def _kv_bytes(serving: Serving, total: int, held: int, token_bytes: int) -> int:
    if serving.kv_tokens:
        return serving.kv_tokens * token_bytes
    if serving.kv_bytes:
        return serving.kv_bytes
    if serving.memory_fraction:
        room = int(total * serving.memory_fraction) - held
    elif serving.most_kv_tokens:
        room = total - held
    else:
        room = kv_memory.default_budget(serving.ranks, reserved=held * serving.ranks)
    if serving.most_kv_tokens:
        room = min(room, serving.most_kv_tokens * token_bytes)
    return max(room, 0)


def _one_request(spec: AttentionSpec, limits: Limits) -> int:
    """The hosts free what has left a sliding window, after each step."""
    kept = spec.sliding_window + limits.tokens if spec.sliding_window else limits.context
    return min(kept, limits.context) * spec.bytes_per_token
