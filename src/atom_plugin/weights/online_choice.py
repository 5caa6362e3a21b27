"""Chooses each matrix's format at load from an online_quant_config, and reports what came of it."""

import re
from collections import defaultdict

from atom_plugin.log import logger
from atom_plugin.quantised import Element
from atom_plugin.weights.formats import Scheme
from atom_plugin.weights.online_config import ONLINE_CONFIG, SCHEMES, OnlineConfig, Rule

# Projections that run as one, and ROCm/ATOM's name for the whole. Any of the names means them all.
_FUSED = (
    ("qkv_proj", "q_proj", "k_proj", "v_proj"),
    ("gate_up_proj", "gate_proj", "up_proj"),
    ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("wk_weights_proj", "wk"),
    ("in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
)
_ROUTED_EXPERTS = re.compile(r"\.(experts\..*|(in|out)put_linear\.weight)$")


class OnlineChoice:
    def __init__(self, config: OnlineConfig) -> None:
        self.config = config
        self._matching: dict[str, list[Rule]] = {}  # for each module of the model so far
        self._obeyed: set[Rule] = set()
        self._changed: defaultdict[str, set[str]] = defaultdict(set)  # modules, by target
        for module in ("lm_head", "model.embed_tokens"):  # A tied model stores only one.
            self.rules_for(module)

    def rules_for(self, name: str) -> list[Rule]:
        """Those that match a matrix. Show it every one, so that it knows which match none."""
        module = module_of(name)
        if module not in self._matching:
            parent, dot, leaf = module.rpartition(".")
            leaves = next((names for names in _FUSED if leaf in names), [leaf])
            names = [f"{parent}{dot}{each}{end}" for each in leaves for end in ("", ".weight")]
            self._matching[module] = [rule for rule in self.config.rules if rule.matches(names)]
        return self._matching[module]

    def scheme(self, name: str, stored: Scheme | None) -> Scheme | None:
        """What a linear layer or an expert is quantised to, unless it stays as it is `stored`."""
        rules = self.rules_for(name)
        target = rules[0].target if rules else self.config.default
        if target is None:
            return None
        wanted = SCHEMES[target]
        if stored and stored.element is Element.INT4:
            return None
        if stored and stored.element is Element.FP4 and wanted.element is not Element.FP4:
            return None  # More bits would bring back nothing.
        self._obeyed.update(rules[:1])
        if stored and _is_already(stored, wanted):
            return None
        self._changed[target].add(module_of(name))
        return wanted

    def include(self, head: "OnlineChoice") -> None:
        """An MTP layer is loaded apart, but the same patterns speak of it."""
        self._matching = head._matching | self._matching
        self._obeyed |= head._obeyed
        for target, modules in head._changed.items():
            self._changed[target] |= modules

    def report(self) -> None:
        """Once the whole model is loaded."""
        counts = [f"{len(modules)} to {target}" for target, modules in self._changed.items()]
        if counts:
            logger.info("atom: modules quantised at load: %s", ", ".join(counts))
        elif self.config.targets:
            logger.warning(
                "atom: nothing was quantised at load: each module is left out, or is stored in"
                " that format, in MXFP4 or in INT4"
            )
        matched = {rule for rules in self._matching.values() for rule in rules}
        for rule in self.config.rules:
            if rule not in matched:
                why = "it matches no module that is served, such as model.layers.0.self_attn.o_proj"
            elif rule.target and rule not in self._obeyed:
                why = "what it matches has an earlier pattern, or always stays as it is stored"
            else:
                continue
            where = f"{ONLINE_CONFIG}'s {rule.key}"
            logger.warning("atom: %r in %s has no effect: %s", rule.pattern, where, why)


def module_of(name: str) -> str:
    """Of a matrix. A layer's routed experts are one module, however they are stored."""
    return _ROUTED_EXPERTS.sub(".experts", name).removesuffix(".weight")


def _is_already(stored: Scheme, wanted: Scheme) -> bool:
    if stored.element is Element.FP4:
        return True
    same_codes = (stored.element, stored.groups) == (wanted.element, wanted.groups)
    inputs = stored.input_quant
    return (
        same_codes and inputs is not None and inputs.element is wanted.element and not stored.static
    )
