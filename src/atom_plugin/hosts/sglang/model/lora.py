"""Our adapters, in the place of SGLang's LoRA manager, which would look for its own layers."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.runtime_context import get_lora

from atom_plugin.errors import AtomError
from atom_plugin.hosts import stopping
from atom_plugin.hosts.adapters import AdapterCache
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.hosts.sglang.startup.uses import key_of
from atom_plugin.layers.lora import AdapterSlots

_CREATE = Seam(
    "sglang.srt.model_executor.model_runner:ModelRunner.init_lora_manager",
    "our manager is put in there",
)


def install() -> None:
    HOST.check([_CREATE])
    seams.wrap_unless_handed_over(_CREATE, _attach)


@stopping.exit_on_refusal()
def _attach(_stock: Callable[[Any], None], runner: Any) -> None:
    runner.lora_manager = manager = LoraManager(runner.model.decoder.build.adapters)
    for ref in get_lora().lora_paths:
        manager.add(ref)


class LoraManager:
    attn_dp_enabled = supports_prefill_cuda_graph = False
    lora_backend = SimpleNamespace(skip_inactive_dense_lora=False)
    num_pinned_loras = 0  # Ours leave their slot last, but do not keep others from it.

    def __init__(self, slots: AdapterSlots) -> None:
        self._cache, self._slots = AdapterCache(slots), slots.limits.slots
        self.lora_refs: dict[str, Any] = {}
        # For SGLang's metrics, by each version's name for it.
        self.memory_pool = SimpleNamespace(
            max_loras_per_batch=self._slots, max_device_loras=self._slots
        )

    def add(self, ref: Any) -> None:
        self._cache.add(key_of(ref))
        self.lora_refs[ref.lora_id] = ref
        if ref.pinned:
            self._cache.pinned.add(key_of(ref))

    def load_lora_adapter(self, ref: Any) -> Any:
        try:
            self.add(ref)
        except AtomError as refusal:
            return self._reply(refusal)
        return self._reply()

    def load_lora_adapter_from_tensors(self, *_: Any, **__: Any) -> Any:
        return self._reply(AtomError("an adapter cannot be sent as tensors", "give its path"))

    def unload_lora_adapter(self, ref: Any) -> Any:
        if loaded := self.lora_refs.pop(ref.lora_id, None):
            self._cache.remove(key_of(loaded))
        return self._reply()

    def validate_lora_batch(self, lora_ids: set[str | None]) -> bool:
        return len(lora_ids - {None}) <= self._slots

    def prepare_lora_batch(self, step: Any) -> None:
        counts = step.extend_seq_lens_cpu if step.forward_mode.is_extend() else None
        self.point(step.lora_ids, counts or [1] * len(step.lora_ids))

    def point(self, lora_ids: Iterable[str | None], counts: Sequence[int]) -> None:
        """A request that has ended may run one more step, after its adapter has been unloaded."""
        refs = (self.lora_refs.get(each or "") for each in lora_ids)
        self._cache.point([ref and key_of(ref) for ref in refs], counts)

    def _already_done(self, *_: Any, **__: Any) -> None:
        """`prepare_lora_batch` does all that a step needs, in a graph or not."""

    fetch_new_loras = reset_lora_batch = reset_routing_cache = _already_done
    init_decode_cuda_graph_batch_info = _already_done

    def _reply(self, refusal: AtomError | None = None) -> Any:
        loaded = {ref.lora_name: ref.lora_path for ref in self.lora_refs.values()}
        return LoRAUpdateOutput(
            success=not refusal, error_message=str(refusal or ""), loaded_adapters=loaded
        )
