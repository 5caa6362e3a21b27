"""Which of vLLM's KV connectors we serve. Each must copy our caches whole, whatever is in them."""

from typing import Any

from vllm import envs

from atom_plugin.errors import AtomError
from atom_plugin.hosts.parallelism import refuse_together
from atom_plugin.kernels.selection import on_gpu

_EXAMPLE, _OFFLOADING = "ExampleConnector", "OffloadingConnector"
_EVERYWHERE = ("NixlConnector", "NixlPullConnector", _EXAMPLE)


def check(config: Any) -> None:
    if config.cache_config.kv_offloading_size:  # vLLM names its connector only later.
        return _check_offloading(config.cache_config.kv_offloading_backend)
    if (transfer := config.kv_transfer_config) is None or transfer.kv_connector is None:
        return
    name, served = transfer.kv_connector, _EVERYWHERE + ((_OFFLOADING,) if on_gpu() else ())
    if name not in served or transfer.kv_connector_module_path:
        fix = f"in --kv-transfer-config, choose among {', '.join(served)}"
        raise AtomError(f"we do not serve the KV connector {name}", fix)
    if getattr(transfer, "enable_kv_checksum", False):  # since vLLM 0.36
        fix = "drop enable_kv_checksum from --kv-transfer-config"
        raise AtomError("vLLM's checksums do not know the layout of our caches", fix)
    if name != _EXAMPLE:
        return
    # It has one file for all the ranks, and saves a whole prompt after its first chunk.
    has_ranks = config.parallel_config.tensor_parallel_size > 1
    refuse_together(_EXAMPLE, ["--tensor-parallel-size" if has_ranks else ""])
    if config.scheduler_config.enable_chunked_prefill:
        raise AtomError(
            f"{_EXAMPLE} would save KV that is not yet written", "pass --no-enable-chunked-prefill"
        )


def _check_offloading(backend: str) -> None:
    if not on_gpu():
        raise AtomError("on a CPU the KV cache is in RAM already", "drop --kv-offloading-size")
    if backend != "native" or envs.VLLM_USE_SIMPLE_KV_OFFLOAD:
        fix = "drop --kv-offloading-backend, and unset VLLM_USE_SIMPLE_KV_OFFLOAD"
        raise AtomError(f"we offload KV only through vLLM's {_OFFLOADING}", fix)


def leaves_the_server(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector != _OFFLOADING
