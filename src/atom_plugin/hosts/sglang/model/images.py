"""Our model behind the vision tower of SGLang's own."""

import copy
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from atom_plugin.hosts import images
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST
from atom_plugin.hosts.sglang.model.wrapper import AtomModel
from atom_plugin.kernels.selection import on_gpu

_QWEN = "qwen3_5:Qwen3_5ForConditionalGeneration"
_STOCK = {
    "Qwen3_5ForConditionalGeneration": _QWEN,
    "Qwen3_5MoeForConditionalGeneration": _QWEN,
    "Mistral3ForConditionalGeneration": "mistral:Mistral3ForConditionalGeneration",
    "KimiK25ForConditionalGeneration": "kimi_k25:KimiK25ForConditionalGeneration",
}
_EMBED = Seam(
    "sglang.srt.managers.mm_utils:prepare_mm_inputs",
    "it runs the tower, and puts its output among our embeddings",
    ("input_ids", "forward_batch", "language_model", "kwargs", "multimodal_model"),
)


class AtomImageModel(AtomModel):
    def __init__(self, config: Any, quant_config: Any = None) -> None:
        super().__init__(config.text_config)
        stock = Seam(f"sglang.srt.models.{_STOCK[config.architectures[0]]}", "we keep its tower")
        HOST.check([stock, _EMBED])
        self.tower = _without_language_model(stock.resolve(), config)
        self.is_mrope_enabled = getattr(self.tower, "is_mrope_enabled", False)

    def load_weights(self, _unstarted_stream: Any) -> None:
        index = self.build(takes_images=True).index
        images.load_tower(self.tower, self.tower.load_weights, index or {})

    def pad_input_ids(self, *args: Any) -> Any:
        return self.tower.pad_input_ids(*args)

    def get_image_feature(self, items: Iterable[Any]) -> Tensor:
        return self._features(self.tower.get_image_feature, items)

    def get_video_feature(self, items: Iterable[Any]) -> Tensor:
        return self._features(self.tower.get_video_feature, items)

    @torch.no_grad()
    def _features(self, encode: Any, items: Iterable[Any]) -> Tensor:
        """On a CPU one at a time, so that an image's neighbours cannot change its bits."""
        groups = [list(items)] if on_gpu() else [[item] for item in items]
        with images.on_all_cores():
            return torch.cat([encode(group).flatten(0, -2) for group in groups])

    def inputs(self, input_ids: Tensor, step: Any) -> Tensor:
        if not (step.forward_mode.is_extend() and step.contains_mm_inputs()):
            return input_ids

        def embed(token_ids: Tensor) -> Tensor:
            return self.decoder.embed(token_ids)

        embed.num_embeddings = self.config.vocab_size  # type: ignore[attr-defined]
        language_model = SimpleNamespace(get_input_embeddings=lambda: embed)
        return _EMBED.resolve()(input_ids, step, language_model, {}, self)


def _without_language_model(stock: Any, config: Any) -> Any:
    class Tower(stock):
        def _get_sgl_model_cls(self, part: Any, *args: Any) -> Any:
            """Mistral's has no `encoder_only`, and looks its parts up here."""
            if part is config.text_config:
                return torch.nn.Identity
            return super()._get_sgl_model_cls(part, *args)

    config = copy.deepcopy(config)
    config.encoder_only, config.language_only = True, False
    return Tower(config)
