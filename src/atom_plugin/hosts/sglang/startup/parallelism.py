"""SGLang's flags for ranks, stages, replicas, nodes and disaggregation, in our words."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.flags import NoEffect, log_no_effect
from atom_plugin.hosts.hand_over import is_ours
from atom_plugin.hosts.parallelism import Flags, Parallelism, expert_count, refuse_together
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.kernels.selection import on_gpu

_CPU_TRANSPORTS = ("mooncake", "mooncake_tcp")
_GPU_TRANSPORTS = (*_CPU_TRANSPORTS, "mori", "nixl")


def parallelism_of(flags: Any, hf_config: Any) -> Parallelism:
    """`flags` are the resolved ones, or a scheduler's `get_parallel()`."""
    apart, together = flags.dp_size, flags.attn_dp_size
    if _is_older_spelling(flags) and together == 1:
        apart, together = 1, apart
    has_experts = expert_count(hf_config) > 0
    return Parallelism(
        tp_size=max(flags.tp_size // together, 1),
        stages=flags.pp_size,
        replicas=apart * together,
        ep_size=flags.ep_size if has_experts else 1,
        replicas_share_experts=together > 1,
        nodes=flags.nnodes,
        local_processes=_local_processes(flags.tp_size * flags.pp_size * apart, flags.nnodes),
    )


def place_on_machine() -> tuple[int, int]:
    """This scheduler's index among those on its machine, and their number."""
    parallel = get_parallel()
    replica = parallel.dp_rank if parallel.dp_size > 1 else 0
    index = (replica * parallel.pp_size + parallel.pp_rank) * parallel.tp_size + parallel.tp_rank
    count = _local_processes(
        parallel.dp_size * parallel.pp_size * parallel.tp_size, parallel.nnodes
    )
    return index % count, count


def flags_of(flags: Any, hf_config: Any) -> Flags:
    sizes = parallelism_of(flags, hf_config)
    in_step = "--enable-dp-attention" if _is_older_spelling(flags) else "--attn-dp-size"
    return Flags(
        tensor_parallel="--tp-size" if flags.tp_size > 1 else "",
        stages="--pp-size" if sizes.stages > 1 else "",
        replicas="--dp-size" if flags.dp_size > 1 else "",
        lockstep=in_step if sizes.replicas_share_experts else "",
        nodes="--nnodes" if sizes.nodes > 1 else "",
        kv_transfer="--disaggregation-mode" if flags.disaggregation_mode != "null" else "",
        speculation="--speculative-algorithm" if flags.speculative_algorithm else "",
    )


def check(server_args: Any, hf_config: Any) -> None:
    flags = seams.RESOLVED.resolve()(server_args)
    sizes, asked = parallelism_of(flags, hf_config), flags_of(flags, hf_config)
    asked.check(hf_config)
    refuse({Feature.SCALE_OUT: not is_ours(hf_config) and flags.ep_size > 1 and "--ep-size"})
    refuse_together(asked.stages, [asked.kv_transfer, asked.lockstep])
    if sizes.replicas_share_experts:
        _require_divisor(asked.lockstep, sizes.replicas, flags.tp_size)
    _require_divisor("--ep-size", flags.ep_size, flags.tp_size)
    sizes.check_sizes(hf_config, seams.STAGE_LAYERS.resolve())
    if asked.kv_transfer:
        _check_transport(flags)


def set_defaults(server_args: Any, hf_config: Any) -> None:
    flags, declare = seams.RESOLVED.resolve()(server_args), seams.DECLARE.resolve()
    if flags.ep_size > 1 and not expert_count(hf_config):
        log_no_effect("--ep-size", NoEffect.EXPERTS)
    if flags.disaggregation_mode != "null":
        # The other way to set a retracted request's KV aside would leave its indexer's keys out.
        declare(server_args, NAME, disaggregation_decode_retraction_backup="cpu_tensor")
        if not on_gpu():  # The prefill loop would make CUDA events.
            declare(server_args, NAME, disable_overlap_schedule=True)


def _check_transport(flags: Any) -> None:
    served = _GPU_TRANSPORTS if on_gpu() else _CPU_TRANSPORTS
    if (transport := flags.disaggregation_transfer_backend) not in served:
        fix = f"in --disaggregation-transfer-backend, choose among {', '.join(served)}"
        raise AtomError(f"we do not transfer KV by {transport}", fix)
    if flags.disaggregation_decode_retraction_backup not in (None, "cpu_tensor"):
        refuse({Feature.KV_TRANSFER: "--disaggregation-decode-retraction-backup"})


def _require_divisor(flag: str, size: int, tp_size: int) -> None:
    if tp_size % size:
        possible = ", ".join(str(each) for each in range(1, tp_size + 1) if tp_size % each == 0)
        raise AtomError(
            f"{flag} asks for {size} groups of the {tp_size} ranks of --tp-size."
            f" These sizes divide them: {possible}"
        )


def _local_processes(processes: int, nodes: int) -> int:
    return max(processes // nodes, 1)


def _is_older_spelling(flags: Any) -> bool:
    """Of --attn-dp-size. SGLang 1.0 has only the newer."""
    return seams.BEFORE_1_0 and flags.enable_dp_attention
