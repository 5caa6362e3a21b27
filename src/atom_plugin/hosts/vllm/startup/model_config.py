"""Steps in as vLLM reads a model's config: to claim the model, or to hand it over."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import ModelRegistry

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts import (
    hand_over,
    hf_config,
    images,
    online_quantisation,
    quantisation,
    report,
    stopping,
)
from atom_plugin.hosts.vllm import seams
from atom_plugin.hosts.vllm.startup import flags, parallelism, refusals, speculation
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.models.config_file import architecture_of, read_raw
from atom_plugin.models.config_values import check_values
from atom_plugin.models.registry import ARCHITECTURES, DRAFT_HEADS, WITH_IMAGES
from atom_plugin.weights.tokenizer_files import check_tokenizer

_OUR_NAMES = (*ARCHITECTURES, *DRAFT_HEADS, *WITH_IMAGES)


class ModelClaim:
    """Our models are in vLLM's registry, except while a model is handed over.

    Even then it may be built of one of our architectures, or have one as its draft.
    """

    def __init__(
        self, register: Callable[[], None], register_with_tower: Callable[[Any], None]
    ) -> None:
        self._register_ours, self._register_with_tower = register, register_with_tower
        models = ModelRegistry.models
        self._stock = {name: models[name] for name in _OUR_NAMES if name in models}
        self._undecided: Any = None  # the EngineArgs, until their model's config has been read
        self._may_hand_over = False  # instead of refusing the flags
        self._refused: str | None = None  # and the cause, while they are resolved again

    def install(self) -> None:
        self._register_ours()
        seams.ENGINE_CONFIG.wrap(self._create_engine_config)
        seams.MODEL_ARGUMENTS.wrap(self._create_model_config)
        seams.READ_CONFIG.wrap(self._on_config_read)
        seams.EARLY_CONFIG.wrap(_refuse_first)
        seams.SPECULATIVE_ARGUMENTS.wrap(_review_speculation)
        seams.DRAFT_VOCABULARY.wrap(_only_if_handed_over)
        seams.CPU_VETO.wrap(_allow_speculation)

    def _create_engine_config(
        self, create: Callable[..., Any], args: Any, *more: Any, **named: Any
    ) -> Any:
        """Most refusals need the resolved config, so to hand over instead, it is resolved twice."""
        if not on_gpu():
            return create(args, *more, **named)
        given, self._may_hand_over = copy.deepcopy(vars(args)), False
        try:
            return create(args, *more, **named)
        except AtomError as refusal:
            if not self._may_hand_over or activation.has_stepped_back():
                raise
            self._refused = refusal.cause
        vars(args).update(given)
        try:
            return create(args, *more, **named)
        finally:
            self._refused = None

    def _create_model_config(self, create: Callable[[Any], Any], args: Any) -> Any:
        stopping.forget_refusal()
        if activation.has_stepped_back():
            activation.step_forward()
            self._register_ours()
        self._undecided = copy.copy(args)
        # transformers writes its own defaults into a dict that it is given.
        self._undecided.hf_overrides = copy.deepcopy(args.hf_overrides)
        try:
            model = create(args)
        finally:
            self._undecided = None
        if activation.mode() == "full":
            ours = hand_over.is_ours(model.hf_config)
            flags.review(args, ours)
            if ours:
                parallelism.free_replicas(args, model)
                speculation.turn_off_prefix_caching(args, model.hf_config)
            if not ours and model.runner_type == "generate":
                report.warn_of_fallback(model.architecture)
            if ours and not model.skip_tokenizer_init and Path(model.tokenizer).is_dir():
                check_tokenizer(model.tokenizer)
        return model

    def _on_config_read(self, describe: Callable[..., Any], model: Any, *args: Any) -> Any:
        engine_args, self._undecided = self._undecided, None
        if engine_args is not None:
            unschedulable = refusals.unschedulable(engine_args, model)
            whole, text_only = model.hf_config, engine_args.language_model_only
            with_tower = not text_only and images.can_serve(
                whole.to_dict(), model.model, model.revision
            )
            config = hand_over.served_part(whole, text_only or with_tower)
            online_config = flags.online_config(engine_args)
            online = online_quantisation.requested(model.quantization, online_config)
            if online:
                hand_over.require_ours_to_quantise(config, model.quantization)
            self._may_hand_over = not online and hand_over.instead_of_refusing(model.hf_config)
            if hand_over.if_needed(config, model.quantization, unschedulable, self._refused):
                ModelRegistry.models.update(self._stock)
            else:
                if config is not whole:
                    model.hf_config = model.hf_text_config = config
                _mend(model, engine_args.hf_overrides)
                if online:
                    setattr(model.hf_config, quantisation.ONLINE_FIELD, online)
                if with_tower:
                    model.hf_config = images.around(whole, config)
                    self._register_with_tower(whole)
                elif config is not whole:
                    report.warn_of_text_part(whole.architectures[0])
        if activation.mode() == "full" and model.runner == "draft":  # We read it for ourselves.
            quantisation.hide(model.hf_config, None)
            model.quantization = None
        elif activation.mode() == "full":
            model.quantization = hand_over.claim_quantisation(model.hf_config, model.quantization)
        return describe(model, *args)


def _refuse_first(stock_verify: Callable[[Any], None], config: Any) -> None:
    if activation.mode() == "full":
        refusals.check_config(config)
        speculation.check(config)
        if not on_gpu():
            speculation.default_to_sync(config)
    stock_verify(config)


def _review_speculation(
    create: Callable[..., Any], args: Any, target_model_config: Any, *more: Any, **named: Any
) -> Any:
    if activation.mode() == "full" and args.speculative_config:
        speculation.check_options(args.speculative_config)
        speculation.check_mtp(args.speculative_config, target_model_config.hf_config)
    return create(args, target_model_config, *more, **named)


def _only_if_handed_over(check: Callable[[Any], None], config: Any) -> None:
    if activation.mode() != "full":
        check(config)


def _allow_speculation(unsupported: Callable[[Any], list[str]], config: Any) -> list[str]:
    return [feature for feature in unsupported(config) if feature != "speculative decoding"]


def _mend(model: Any, hf_overrides: Any) -> None:
    config, source = model.hf_config, model.hf_config_path or model.model
    overrides = hf_overrides if isinstance(hf_overrides, dict) else {}  # or a function
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("Model") and "architectures" not in overrides and not on_gpu():
        architecture_of(read_raw(source, model.revision))  # vLLM makes up such a name for none.
    if hand_over.is_ours(config):
        if overrides:
            hf_config.apply_overrides(config, overrides, source, model.revision)
        check_values(config.to_dict())
    if model.dtype == "auto":
        hf_config.fill_in_dtype(config, model.model, model.revision)
