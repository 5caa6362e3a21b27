"""Our model under vLLM's poolers, for embeddings, classes and scores."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST
from atom_plugin.hosts.vllm.model.wrapper import AtomModel
from atom_plugin.kernels.selection import on_gpu

_CONVERSIONS = [
    Seam(
        f"vllm.model_executor.models.adapters:{name}",
        "its class would copy the whole checkpoint in search of a parameter",
        ("cls",),
    )
    for name in ("as_embedding_model", "as_seq_cls_model")
]
_HEAD = Seam(
    "vllm.model_executor.layers.pooler.seqwise.heads:SequencePoolerHead",
    "on a CPU it takes a request at a time, so that its neighbours cannot change its bits",
)


@functools.cache
def install() -> None:
    HOST.check([*_CONVERSIONS, _HEAD])
    for seam in _CONVERSIONS:
        seam.wrap(lambda stock, cls: (pooled if issubclass(cls, AtomModel) else stock)(cls))


@functools.cache
def pooled(model_class: Any, scores_pairs: bool = False) -> type:
    if getattr(model_class, "is_pooling_model", False):
        return model_class

    class AtomPoolingModel(model_class):
        is_pooling_model = True
        score_type = "cross-encoder" if scores_pairs else "bi-encoder"

        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.pooler = _pooler(vllm_config.model_config.pooler_config, self.decoder.classifier)

        def forward(self, input_ids: Tensor, positions: Tensor, **kwargs: Any) -> Tensor:
            """A copy, since a pooler may keep tokens' states past the step."""
            return super().forward(input_ids, positions, **kwargs).clone()

    return AtomPoolingModel


def _pooler(config: Any, classifier: Callable[[Tensor], Tensor] | None) -> Any:
    from vllm.model_executor.layers.pooler import DispatchPooler

    if classifier:
        pooler = DispatchPooler.for_seq_cls(config, classifier=classifier)
    else:
        pooler = DispatchPooler.for_embedding(config)
    for each in () if on_gpu() else pooler.poolers_by_task.values():
        if isinstance(head := getattr(each, "head", None), _HEAD.resolve()):
            head.forward = functools.partial(_one_at_a_time, head.forward)
    return pooler


def _one_at_a_time(head: Callable[..., Any], pooled: Any, metadata: Any) -> list[Tensor]:
    return [head(pooled[i : i + 1], metadata[i : i + 1])[0] for i in range(len(pooled))]
