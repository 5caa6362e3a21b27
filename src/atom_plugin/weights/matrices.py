"""Hands out a checkpoint's matrices, quantised or not, so that no layer sees a format."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.quantised import Element, Quantised, Weight
from atom_plugin.weights.checkpoint import FLOATS, Checkpoint
from atom_plugin.weights.formats import Format, Scheme
from atom_plugin.weights.integers import to_int8
from atom_plugin.weights.online_choice import OnlineChoice, module_of
from atom_plugin.weights.online_config import SCHEMES
from atom_plugin.weights.quantiser import quantise_part

ALL = slice(None)
_CODES = {Element.FP8: ("F8_E4M3",), Element.INT8: ("I8",), Element.FP4: ("U8",)}
_FORMAT_NAMES = {
    Element.FP8: "fp8",
    Element.INT8: "int8",
    Element.FP4: "mxfp4",
    Element.INT4: "int4",
}
_KEY_SCALES = ("k_scale", "attn.k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
_VALUE_SCALES = ("v_scale", "attn.v_scale", "v_proj.v_scale", "v_proj.output_scale")
# For attention that is itself computed in FP8, or a cache of expanded keys. We have neither.
_OTHER_SCALES = (
    "q_scale",
    "prob_scale",
    "prob_output_scale",
    *(f"{part}.output_scale" for part in ("q_proj", "q_a_proj", "q_b_proj")),
    *(f"{part}.output_scale" for part in ("kv_a_proj_with_mqa", "kv_b_proj")),
)


class Matrices:
    def __init__(self, checkpoint: Checkpoint, format: Format, online: OnlineChoice) -> None:
        self._checkpoint, self._format, self.online = checkpoint, format, online
        at_load = (size for target in online.config.targets for size in SCHEMES[target].groups)
        self.unit = math.lcm(format.unit, *at_load)
        self._unfused: dict[str, Weight] = {}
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
        module = self._checkpoint.stored_name(stored_as).removesuffix(stored_as[len(name) :])
        return self._format.scheme(module.removesuffix(".weight"))

    def served_scheme(self, name: str) -> Scheme | None:
        """Of a linear layer or an expert, once it is loaded."""
        stored = self.scheme(name)
        return self.online.scheme(name, stored) or stored

    def unfuse(self, parent: str, fused: str, parts: Mapping[str, int], inputs: int) -> None:
        """Lets `view` find the parts of a fused module, which have these numbers of outputs."""
        whole, start = self.view(f"{parent}.{fused}.weight", sum(parts.values()), inputs), 0
        for part, outputs in parts.items():
            self._unfused[f"{parent}.{part}.weight"] = whole[start : start + outputs]
            start += outputs

    def view(self, name: str, *shape: int) -> Weight:
        """The matrix, still in its file. `load_part` reads a rank's part of it."""
        self.online.rules_for(name)
        if name in self._unfused:
            return self._unfused.pop(name)
        if (scheme := self.scheme(name)) is None:
            return self._checkpoint.view(self._stored_as(name), *shape)
        codes, scales = self._codes(name, scheme, shape), self._scales(name, scheme, shape)
        static = None
        if scheme.static:
            module = f"{name.removesuffix('.weight')}{'.' if name.endswith('.weight') else '_'}"
            found = self._checkpoint.either(f"{module}input_scale", f"{module}activation_scale")
            static = self._scale(found, (*shape[:-2], 1, 1), divides=True).expand(*shape[:-1], 1)
        dtype = self._checkpoint.dtype
        return Quantised(
            scheme.element, codes, scales, scheme.group, dtype, scheme.input_quant, static
        )

    def groups(self, name: str, view: Weight) -> list[int]:
        """Once it is loaded, its inputs share scales in groups of these sizes."""
        stored = _scheme_of(view)
        served = self.online.scheme(name, stored) or stored
        return served.groups if served else []

    def load_part(
        self, name: str, view: Weight, rows: slice | list[int] = ALL, columns: slice = ALL
    ) -> Weight:
        """Of a linear layer or of experts. `columns` is as for `Quantised.columns`."""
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

    def load(self, view: Weight, as_stored: bool = False) -> Weight:
        """Any integer format at load makes it INT8, as befits a head, unless it is `as_stored`."""
        load = self._checkpoint.load
        if isinstance(view, Quantised):
            return self._noted(view.changed(lambda part: load(part, part.dtype)))
        if self._format.at_load and not as_stored:
            return self._noted(to_int8(load(view)))
        return load(view)

    def cache_scales(self, attention: str, in_use: bool) -> tuple[float, float]:
        """Of an FP8 cache's keys and values: 1 where the checkpoint has none."""
        checkpoint = self._checkpoint

        def take(spellings: tuple[str, ...], default: float) -> float:
            name = checkpoint.either(*(f"{attention}.{each}" for each in spellings))
            if not in_use or name not in checkpoint:
                return default
            scale = self._scale(name, (), divides=True)
            return default if scale.is_meta else float(scale)

        joint = f"{attention}.kv_scale" in checkpoint
        keys = take(_KEY_SCALES, 1.0)
        values = take(_VALUE_SCALES, keys if joint else 1.0)
        checkpoint.discard(
            f"{attention}.{each}" for each in (*_KEY_SCALES, *_VALUE_SCALES, *_OTHER_SCALES)
        )
        return keys, values

    def _noted(self, loaded: Quantised) -> Quantised:
        self._elements.add(loaded.element)
        return loaded

    def _stored_as(self, name: str) -> str:
        return self._checkpoint.either(name, f"{name}_blocks", f"{name}_packed")

    def _codes(self, name: str, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
        (*outer, inputs), stored, view = shape, self._stored_as(name), self._checkpoint.view
        if scheme.element is Element.FP4 and inputs % 32:
            raise CheckpointError(f"tensor {stored} has {inputs} inputs, not whole groups of 32")
        if stored.endswith("_blocks"):
            return view(stored, *outer, inputs // 32, 16, dtypes=["U8"]).flatten(-2)
        if stored.endswith("_packed"):  # four to a word, each with 128 added
            view(f"{name}_shape", len(shape), dtypes=["I32", "I64"])
            words = view(stored, *outer, -(-inputs // 4), dtypes=["I32"])
            return words.view(torch.uint8)[..., :inputs] ^ 0x80
        width = inputs // scheme.element.per_byte
        return view(name, *outer, width, dtypes=_CODES[scheme.element]).view(torch.uint8)

    def _scales(self, name: str, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
        *outer, outputs, inputs = shape
        spellings = f"{name}_scale", f"{name}_scale_inv", f"{name}_scales"
        found, groups = self._checkpoint.either(*spellings), -(-inputs // (scheme.group or inputs))
        if found not in self._checkpoint:
            raise CheckpointError(
                f"{name} is quantised, but the checkpoint lacks {' or '.join(spellings)}"
            )
        if scheme.element is Element.FP4:
            stored = self._checkpoint.view(found, *outer, outputs, groups, dtypes=["U8", "F8_E8M0"])
            return stored.view(torch.uint8)
        grids = {
            rows or outputs: (*outer, -(-outputs // (rows or outputs)), groups)
            for rows in scheme.rows
        }
        size = self._checkpoint.stored(found).elements
        rows = next((rows for rows, grid in grids.items() if math.prod(grid) == size), max(grids))
        scales = self._scale(found, grids[rows])
        return (
            scales[..., None, :]
            .expand(*grids[rows][:-1], rows, groups)
            .flatten(-3, -2)[..., :outputs, :]
        )

    def _scale(self, name: str, shape: tuple[int, ...], divides: bool = False) -> Tensor:
        """In fp32. Formats differ in which dimensions of 1 they store."""
        stored = self._checkpoint.stored(name).shape
        fits = [n for n in stored if n != 1] == [n for n in shape if n != 1]
        view = self._checkpoint.view(
            name, *(stored if fits else shape), dtypes=[*FLOATS, "F8_E8M0"]
        )
        scales = view.float().reshape(shape)
        if not scales.is_meta and not (scales.isfinite() & (scales > 0 if divides else True)).all():
            raise CheckpointError(
                f"tensor {name} holds a scale that cannot be used: {scales.min()}"
            )
        return scales


def _scheme_of(view: Weight) -> Scheme | None:
    if isinstance(view, Tensor):
        return None
    return Scheme(view.element, (1,), view.group, view.input_quant, view.input_scales is not None)
