"""vLLM's flags for ranks, stages, replicas and nodes, in our words."""

from typing import Any

from atom_plugin.hosts.parallelism import Flags, Parallelism
from atom_plugin.hosts.vllm import seams
from atom_plugin.kernels.selection import on_gpu

_KEY = "atom_replicas"


def parallelism_of(config: Any) -> Parallelism:
    """`config` is a VllmConfig, in any process."""
    parallel, counts = config.parallel_config, _counts(config)
    deals_experts = parallel.enable_expert_parallel
    return Parallelism(
        tp_size=parallel.tensor_parallel_size,
        stages=parallel.pipeline_parallel_size,
        replicas=counts["replicas"],
        ep_size=parallel.tensor_parallel_size * counts["replicas"] if deals_experts else 1,
        replicas_share_experts=deals_experts and counts["replicas"] > 1,
        nodes=counts["nodes"],
        local_processes=counts["local"] * parallel.local_world_size,
    )


def local_index(config: Any, local_rank: int) -> int:
    """Of a worker, among all those on its machine."""
    parallel = config.parallel_config
    replica = (parallel.data_parallel_rank_local or 0) % _counts(config)["local"]
    return replica * parallel.local_world_size + local_rank


def stage_layers(config: Any) -> list[range]:
    partition = seams.STAGE_LAYERS.resolve()
    return parallelism_of(config).stage_layers(config.model_config.hf_config, partition)


def flags_of(config: Any) -> Flags:
    sizes, model = parallelism_of(config), config.model_config
    replicas = "--data-parallel-size" if sizes.replicas > 1 else ""
    lockstep = "--enable-expert-parallel across replicas"
    if not sizes.replicas_share_experts:
        lockstep = "an external load balancer for replicas with experts"
    return Flags(
        tensor_parallel="--tensor-parallel-size" if sizes.tp_size > 1 else "",
        stages="--pipeline-parallel-size" if sizes.stages > 1 else "",
        replicas=replicas,
        lockstep=lockstep if replicas and model.is_moe else "",
        nodes="--nnodes" if sizes.nodes > 1 else "",
        kv_transfer=transfer_flag(config),
        speculation="--speculative-config" if config.speculative_config else "",
    )


def check(config: Any) -> None:
    sizes, model = parallelism_of(config), config.model_config
    flags_of(config).check(model.hf_config)
    if model.is_moe or not config.parallel_config.enable_expert_parallel:  # Or vLLM refuses it.
        sizes.check_sizes(model.hf_config, seams.STAGE_LAYERS.resolve())
    if sizes.replicas > 1 and isinstance(config.additional_config, dict):
        config.additional_config = {**config.additional_config, _KEY: _counts(config)}


def transfer_flag(config: Any) -> str:
    if config.cache_config.kv_offloading_size:
        return "--kv-offloading-size"
    return "--kv-transfer-config" if config.kv_transfer_config else ""


def free_replicas(args: Any, model: Any) -> None:
    """Changes these EngineArgs and this ModelConfig, if each replica holds a whole model of ours.

    vLLM would keep replicas with experts in step, so that all wait for one's long prompt.
    """
    balanced_outside = args.data_parallel_external_lb or args.data_parallel_rank is not None
    if args.data_parallel_size == 1 or args.enable_expert_parallel or balanced_outside:
        return
    model.model_arch_config.num_experts = 0
    has_one_rank = args.tensor_parallel_size * args.pipeline_parallel_size == 1
    if has_one_rank and not on_gpu():  # As without replicas, it needs no process of its own.
        args.distributed_executor_backend = args.distributed_executor_backend or "uni"


def _counts(config: Any) -> dict[str, int]:
    """vLLM tells an independent engine that it is the only one, so `check` has noted them down."""
    parallel, extras = config.parallel_config, config.additional_config
    return (isinstance(extras, dict) and extras.get(_KEY)) or {
        "replicas": parallel.data_parallel_size,
        "local": max(parallel.data_parallel_size_local, 1),
        "nodes": parallel.nnodes,
    }
