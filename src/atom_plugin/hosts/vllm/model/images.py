"""vLLM's own multimodal model, with ours in the place of its language model."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from atom_plugin.hosts import images
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST
from atom_plugin.kernels.selection import on_gpu

# The module of each, and the name by which it builds its language model there.
_STOCK = {
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "Qwen3_5ForCausalLM"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5", "Qwen3_5MoeForCausalLM"),
    "Mistral3ForConditionalGeneration": ("mistral3", "init_vllm_registered_model"),
    "KimiK25ForConditionalGeneration": ("kimi_k25", "init_vllm_registered_model"),
}

_BATCH_IMAGES = Seam(
    "vllm.v1.worker.gpu.mm.encoder_runner:group_and_batch_mm_kwargs",
    "on a CPU, an image's neighbours must not change its bits",
    ("mm_kwargs",),
)


class _Embedding(torch.nn.Module):
    """All of a language model that vLLM's code for images still calls."""

    make_empty_intermediate_tensors = None
    embed_input_ids: Callable[[Tensor], Tensor]

    def __init__(self, **_: Any) -> None:
        super().__init__()


def _one_at_a_time(batch: Callable[..., Iterable], items: Iterable, **options: Any) -> Iterator:
    for item in items:
        yield from batch([item], **options)


@functools.cache
def with_tower(text_class: Any, architecture: str) -> type:
    module, builder = _STOCK[architecture]
    stock_seam, language_model = (
        Seam(f"vllm.model_executor.models.{module}:{name}", "we keep its tower and its processor")
        for name in (architecture, builder)
    )
    HOST.check([stock_seam, language_model, _BATCH_IMAGES])
    if not on_gpu():
        _BATCH_IMAGES.wrap(_one_at_a_time)
    stock = stock_seam.resolve()

    class AtomImageModel(text_class, stock):  # type: ignore[valid-type, misc]
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            stock_builder = language_model.resolve()
            language_model.replace(_Embedding)
            try:
                stock.__init__(self, vllm_config=vllm_config, prefix=prefix)
            finally:
                language_model.replace(stock_builder)
            del self.make_empty_intermediate_tensors  # which hid ours
            index = self.build(vllm_config, prefix).index
            self.language_model.embed_input_ids = self.decoder.embed
            towers = [each for each in self.children() if each is not self.attention]
            images.load_tower(
                torch.nn.ModuleList(towers), functools.partial(stock.load_weights, self), index
            )

        def set_moe_parameters(self) -> None:
            """They describe vLLM's own experts."""

        def embed_multimodal(self, **inputs: Any) -> Iterable[Tensor]:
            with images.on_all_cores():
                return stock.embed_multimodal(self, **inputs)

        def embed_input_ids(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            # On a GPU, a missing draft is -1.
            return stock.embed_input_ids(self, input_ids.clamp(min=0), *args, **kwargs)

    return AtomImageModel
