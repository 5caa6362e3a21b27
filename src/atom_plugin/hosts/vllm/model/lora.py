"""Our adapters, in the place of vLLM's LoRA manager, which would look for its own layers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts.adapters import AdapterCache, AdapterKey
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST

_LOAD = Seam(
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model",
    "our manager is put in there",
    ("model", "vllm_config"),
)
_WARM_UP_PATH = "/not/a/real/path"


class LoadsAdapters:
    """For a worker."""

    model_runner: Any

    def load_adapter(self, *key: Any) -> str:
        """Gives the refusal, if any. Were each rank to raise it, vLLM would read only one's."""
        try:
            self.model_runner.lora_manager.cache.add(AdapterKey(*key))
        except AtomError as refusal:
            return refusal.cause + (f". To fix it, {refusal.fix}" if refusal.fix else "")
        return ""


@functools.cache
def install() -> None:
    HOST.check([_LOAD])
    _LOAD.wrap(_attach)


def _attach(stock: Callable[..., Any], runner: Any, model: Any, config: Any, *args: Any) -> Any:
    if not hasattr(model, "decoder"):  # It has been handed over.
        return stock(runner, model, config, *args)
    cache = AdapterCache(model.decoder.build.adapters, config.lora_config.max_cpu_loras)
    runner.lora_manager = LoraManager(cache)
    return model


class LoraManager:
    def __init__(self, cache: AdapterCache) -> None:
        self.cache = cache

    def set_active_adapters(self, requests: Iterable[Any], mapping: Any) -> None:
        self.point(requests, mapping.index_mapping)

    def point(self, requests: Iterable[Any], ids: Sequence[int]) -> None:
        """`ids` has one for each token, and 0 for the base model."""
        keys = {each.lora_int_id: _key(each) for each in requests if each.path != _WARM_UP_PATH}
        runs = [(keys.get(each), len(list(run))) for each, run in itertools.groupby(ids)]
        self.cache.point([key for key, _ in runs], [count for _, count in runs])

    def add_adapter(self, request: Any) -> bool:
        self.cache.add(_key(request))
        return True

    def remove_adapter(self, adapter_id: int) -> bool:
        for key in (keys := self._keys(adapter_id)):
            self.cache.remove(key)
        return bool(keys)

    def pin_adapter(self, adapter_id: int) -> bool:
        self.cache.pinned.update(keys := self._keys(adapter_id))
        return bool(keys)

    def list_adapters(self) -> set[int | str]:
        return {key.id for key in self.cache.kept}

    def remove_all_adapters(self) -> None:
        for key in list(self.cache.kept):
            self.cache.remove(key)

    def supports_tower_connector_lora(self) -> bool:
        return False

    # vLLM warms up on made-up adapters. Our kernels are launched alike without any.
    dummy_lora_cache = contextlib.nullcontext

    def add_dummy_lora(self, request: Any, rank: int) -> bool:
        return False

    def get_dummy_lora_warmup_rank(self, rank: int) -> int:
        return rank

    def _keys(self, adapter_id: int) -> list[AdapterKey]:
        return [key for key in self.cache.kept if key.id == adapter_id]


def _key(request: Any) -> AdapterKey:
    return AdapterKey(request.lora_int_id, request.lora_name, request.lora_path)
