"""Hands out a checkpoint's matrices, quantised or not, so that no layer sees a format."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.quantised import Element, Quantised, Weight
from atom_plugin.weights import scaled, sharding
from atom_plugin.weights.checkpoint import FLOATS, Checkpoint
from atom_plugin.weights.formats import GROUP_UNIT, MOVE_SIDE_CONFIG, Format, Scheme
from atom_plugin.weights.int4_view import Int4View
from atom_plugin.weights.integers import to_int8
from atom_plugin.weights.online_choice import OnlineChoice, module_of
from atom_plugin.weights.online_config import SCHEMES
from atom_plugin.weights.packed_integers import PackedMatrix, qweight_of
from atom_plugin.weights.quantiser import quantise_part

View = Weight | Int4View  # a matrix in its file. Cut it only as `view[..., rows, :]`.
ALL = slice(None)
_FORMAT_NAMES = {
    Element.FP8: "fp8",
    Element.INT8: "int8",
    Element.FP4: "mxfp4",
    Element.INT4: "int4",
}


class Matrices:
    def __init__(self, checkpoint: Checkpoint, format: Format, online: OnlineChoice) -> None:
        self._checkpoint, self._format, self.online = checkpoint, format, online
        at_load = (size for target in online.config.targets for size in SCHEMES[target].groups)
        self.unit = math.lcm(format.unit, *at_load)
        self._unfused: dict[str, View] = {}
        self.fused: dict[str, dict[str, int]] = {}  # by module: its parts, and their outputs
        self._elements: set[Element] = set()

    @property
    def weight_format(self) -> str:
        """What the quantised matrices loaded so far hold, or else the dtype of them all."""
        names = sorted(_FORMAT_NAMES[element] for element in self._elements)
        return "+".join(names) or str(self._checkpoint.dtype).removeprefix("torch.")

    def __contains__(self, name: str) -> bool:
        return self._stored_as(name) in self._checkpoint

    def scheme(self, name: str) -> Scheme | None:
        """A matrix of floats is taken as it is, since exporters leave some out without saying."""
        stored_as = self._stored_as(name)
        if self._checkpoint.stored(stored_as).dtype in FLOATS:
            return None
        suffix = stored_as.removeprefix(name.removesuffix(".weight"))
        module = self._checkpoint.stored_name(stored_as).removesuffix(suffix)
        if suffix == ".qweight" and not self._format.rules:
            raise CheckpointError(
                f"tensor {module}.qweight is in AWQ or GPTQ, but config.json does not say so",
                MOVE_SIDE_CONFIG,
            )
        return self._format.scheme(module.removesuffix(".weight"))

    def served_scheme(self, name: str) -> Scheme | None:
        """Of a linear layer or an expert, once it is loaded."""
        stored = self.scheme(name)
        return self.online.scheme(name, stored) or stored

    def unfuse(self, parent: str, fused: str, parts: Mapping[str, int], inputs: int) -> None:
        """Lets `view` find the parts of a fused module, which have these numbers of outputs."""
        self.fused[f"{parent}.{fused}"] = {f"{parent}.{part}": parts[part] for part in parts}
        if all(f"{parent}.{part}.weight" in self for part in parts):
            return  # GPTQModel stores them apart.
        whole, start = self.view(f"{parent}.{fused}.weight", sum(parts.values()), inputs), 0
        for part, outputs in parts.items():
            self._unfused[f"{parent}.{part}.weight"] = whole[..., start : start + outputs, :]
            start += outputs

    def view(self, name: str, *shape: int) -> View:
        """The matrix, still in its file. `load_part` reads a rank's part of it."""
        self.online.rules_for(name)
        if name in self._unfused:
            return self._unfused.pop(name)
        if (scheme := self.scheme(name)) is None:
            return self._checkpoint.view(self._stored_as(name), *shape)
        if scheme.packing:
            return PackedMatrix(self._checkpoint, name, scheme, shape).view()
        return scaled.view_scaled(self._checkpoint, name, scheme, shape)

    def groups(self, name: str, view: View) -> list[int]:
        """Its inputs may be cut only at multiples of these."""
        if isinstance(view, Int4View):
            return []
        stored = _scheme_of(view)
        served = self.online.scheme(name, stored) or stored
        return served.groups if served else []

    def even_share(self, name: str, view: View, total: int, rank: int, size: int) -> list[slice]:
        """As `sharding.even_share`, of `total` of its inputs."""
        groups = self.groups(name, view)
        if isinstance(view, Int4View):  # A group that is split costs one more scale.
            groups = [view.group if view.group and view.group * size <= total else GROUP_UNIT]
        return sharding.even_share(name, total, rank, size, groups)

    def load_part(
        self, name: str, view: View, rows: slice | list[int] = ALL, columns: slice = ALL
    ) -> Weight:
        """Of a linear layer or of experts. `columns` is as for `Quantised.columns`."""
        if isinstance(view, Int4View):  # No format at load has fewer bits.
            return self._noted(view[..., rows, :].read(columns, self._checkpoint.device))
        if scheme := self.online.scheme(name, _scheme_of(view)):
            if scheme.element is Element.FP4 and view.shape[-1] % 32:
                raise AtomError(
                    f"{module_of(name)} has {view.shape[-1]} inputs, and MXFP4 takes groups of 32",
                    "name it in online_quant_config's exclude_layer, or choose FP8",
                )
            self._elements.add(scheme.element)
            dtype, device = self._checkpoint.dtype, self._checkpoint.device
            return quantise_part(view, rows, columns, scheme, dtype, device)
        part = view[..., rows, :]
        part = part[..., columns] if isinstance(part, Tensor) else part.columns(columns)
        if self._format.at_load and isinstance(part, Tensor):
            return self._noted(self._format.at_load.quantise(self._checkpoint.load(part)))
        return self.load(part)

    def load(self, view: View, as_stored: bool = False) -> Weight:
        """Any integer format at load makes it INT8, as befits a head, unless it is `as_stored`."""
        load = self._checkpoint.load
        if isinstance(view, Int4View):
            return self._noted(view.read(ALL, self._checkpoint.device))
        if isinstance(view, Quantised):
            return self._noted(view.changed(lambda part: load(part, part.dtype)))
        if self._format.at_load and not as_stored:
            return self._noted(to_int8(load(view)))
        return load(view)

    def unpacked(self, view: View) -> Weight:
        """For a matrix that is expanded at load, and so not served in its format."""
        return view.read(ALL, self._checkpoint.device) if isinstance(view, Int4View) else view

    def _noted(self, loaded: Quantised) -> Quantised:
        self._elements.add(loaded.element)
        return loaded

    def _stored_as(self, name: str) -> str:
        return self._checkpoint.either(scaled.stored_as(self._checkpoint, name), qweight_of(name))


def fed_by_group(view: View) -> tuple[View, Tensor | None]:
    """The same matrix for inputs that come group by group, and which those are, if that differs.

    Whatever computes them in that order saves a gather, and lets ranks hold whole groups.
    """
    if isinstance(view, Int4View) and view.by_group is not None:
        return replace(view, takes_inputs_by_group=True), view.by_group
    return view, None


def of_experts(view: View, experts: slice) -> View:
    """`view` has the expert as its first dimension."""
    return view.of_experts(experts) if isinstance(view, Int4View) else view[experts]


def _scheme_of(view: Weight) -> Scheme | None:
    if isinstance(view, Tensor):
        return None
    return Scheme(view.element, (1,), view.group, view.input_quant, view.input_scales is not None)
