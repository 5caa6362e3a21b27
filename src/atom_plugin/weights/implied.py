"""The checkpoint that a config implies, for a dry run that has nothing but config.json."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from atom_plugin.quantised import Element
from atom_plugin.weights.checkpoint import FLOATS, Checkpoint
from atom_plugin.weights.formats import Format
from atom_plugin.weights.index import Stored

_CODES = {Element.FP8: "F8_E4M3", Element.INT8: "I8", Element.FP4: "U8", Element.INT4: "I32"}
# Experts are implied to be fused, which takes hundreds of times fewer tensors than one by one.
_OPTIONAL = ("experts.gate_up_proj", "weight_scale", "_proj_scale")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate|down)(_up)?_proj")
# Exporters leave these as floats, and not all of them say so.
_NEVER_QUANTISED = re.compile(
    r"(.*\.)?(embed_tokens|lm_head|gate|router|router\.layer|weights_proj|eh_proj"
    r"|shared_expert_gate|in_proj_(a|b|ba)|mtp\.fc)\.weight"
)


class ImpliedCheckpoint(Checkpoint):
    """On the meta device. It has whatever a model asks for, in the dtype that the format says."""

    def __init__(self, format: Format, dtype: torch.dtype) -> None:
        super().__init__({}, dtype, torch.device("meta"))
        self._format = format

    def __contains__(self, name: str) -> bool:
        return name.endswith(_OPTIONAL)

    def stored(self, name: str) -> Stored:
        """Its shape is known only once it is asked for."""
        module = self.stored_name(name).removesuffix(".weight")
        scheme = None if _NEVER_QUANTISED.fullmatch(name) else self._format.scheme(module)
        return Stored((), _CODES[scheme.element] if scheme else "BF16")

    def stored_name(self, name: str) -> str:
        """A format's patterns are written for experts that are stored one by one."""
        fused = _FUSED_EXPERTS.fullmatch(name)
        return f"{fused[1]}.0.{fused[2]}_proj.weight" if fused else name

    def view(self, name: str, *shape: int, dtypes: Sequence[str] = FLOATS) -> Tensor:
        dtype = self.dtype if "BF16" in dtypes else torch.uint8
        return torch.empty(shape, dtype=dtype, device=self.device)
