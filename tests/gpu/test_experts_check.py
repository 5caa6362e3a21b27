"""The experts' self-check passes AITER's ways of rounding, and no wrong kernel."""

import dataclasses
import functools
import inspect
import sys

import pytest
import torch

from atom_plugin.kernels.aiter.moe import MXFP8_FROM_TOKENS, AiterExperts
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.triton.moe import TritonExperts
from atom_plugin.kernels.verify import experts_check
from tests.gpu.expert_formats import MI300, MI350, random_experts
from tests.gpu.stand_ins import moe as stand_ins
from tests.gpu.stand_ins.shuffle import unshuffled_weight

pytestmark = pytest.mark.usefixtures("called")


@dataclasses.dataclass(frozen=True)
class Rule:
    format: str
    gpu: object = MI350
    newer: bool = True
    tuned_kernel: str | None = None
    mxfp8_from: int | None = None


RULES = {
    "none": Rule("bf16"),
    "FP8 blocks to 240": Rule("FP8 blocks", MI300),
    "FP8 blocks to 448": Rule("FP8 blocks"),
    "FP8 tokens to 240": Rule("FP8 per token", MI300),
    "FP8 tokens to 448": Rule("FP8 per token"),
    "exact scales for ue8m0": Rule("FP8 powers of two", MI300),
    "dynamic scales for static": Rule("FP8 static", MI300),
    "MXFP4 to the nearest scale": Rule("MXFP4", newer=False),
    "MXFP4 with the scale rounded up": Rule("MXFP4"),
    "MXFP4 in the first product's kernel": Rule("MXFP4", tuned_kernel="fused"),
    "MXFP4 split-K, in 16 bits": Rule("MXFP4", tuned_kernel="split-K"),
    "GPT-OSS in 16 bits": Rule("GPT-OSS"),
    "GPT-OSS in MXFP8, as the user asked": Rule("GPT-OSS", mxfp8_from=2),
    "MXFP8 for static FP8": Rule("GPT-OSS, FP8 inputs", mxfp8_from=2),
    "MXFP8 in the first product's kernel": Rule(
        "GPT-OSS, FP8 inputs", tuned_kernel="fused", mxfp8_from=2
    ),
}


@pytest.fixture
def excess_under(request, monkeypatch):
    def excess(rule, weights):
        if rule.newer:
            request.getfixturevalue("newer_aiter")
        if rule.mxfp8_from:
            monkeypatch.setenv(MXFP8_FROM_TOKENS, str(rule.mxfp8_from))
        tuned = {2**exponent: rule.tuned_kernel for exponent in range(16)}
        monkeypatch.setattr(stand_ins, "tuned_kernels", tuned)
        return experts_check.experts(AiterExperts(weights, rule.gpu), rule.gpu, weights)

    return excess


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_right_kernel_passes(excess_under, rule):
    assert 0 < excess_under(rule, random_experts(rule.format)) <= 1


@pytest.mark.parametrize("format, held", [("bf16", 1), ("FP8 blocks", 3), ("MXFP4", 3)])
@pytest.mark.parametrize("kind", [AiterExperts, TritonExperts])
def test_a_run_of_a_layers_experts_must_be_the_right_one(kind, format, held):
    gpu = MI350 if kind is AiterExperts else INTERPRETER
    weights = dataclasses.replace(random_experts(format, count=held, slots=2), first=3, elsewhere=6)
    assert experts_check.experts(kind(weights, gpu), gpu, weights) <= 1
    shifted = kind(dataclasses.replace(weights, first=4), gpu)
    assert experts_check.experts(shifted, gpu, weights) > 1


def with_outliers(weights, doublings):
    """As in trained models, a few of an expert's features are far larger than the rest."""
    for part in (weights.gate, weights.up):
        scales = getattr(part.weight, "scales", part.weight)
        if scales.dtype == torch.uint8:
            scales[:, ::97] += doublings
        elif getattr(part.weight, "group", None) is None:
            scales[:, ::97] *= 2**doublings
        else:  # a block has one scale, so its other outputs shrink
            part.weight.codes[:, torch.arange(scales.shape[1]) % 97 != 0] &= 0xEF
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("slots, doublings", [(2, 2), (2, 5), (9, 4)])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_right_kernel_passes_on_weights_with_outliers(excess_under, rule, slots, doublings):
    weights = random_experts(rule.format, 512, count=10, slots=slots, max_tokens=19)
    assert excess_under(rule, with_outliers(weights, doublings)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FP8 blocks to 240", "MXFP4 with the scale rounded up"])
def test_a_right_kernel_passes_at_deepseeks_widths(excess_under, name):
    weights = random_experts(RULES[name].format, 7168, 256, count=10, max_tokens=2)
    assert excess_under(RULES[name], weights) <= 1


def swap_gate_and_up(call):
    """Whether they alternate by 16 outputs or are halves, and with their scales."""
    for name in ("w1", "w1_scale"):
        if name in call:
            halves = call[name].view(torch.uint8).view(len(call["w1"]), 2, -1)
            swapped = halves.flip(1).view(len(call[name]), *call[name].shape[1:-1], -1)
            call[name] = swapped.view(call[name].dtype)
    call["w1"].is_shuffled = True


def leave_unshuffled(call):
    call["w2"] = unshuffled_weight(call["w2"])
    call["w2"].is_shuffled = True


def take_the_next_experts_scales(call):
    scales = call["w2_scale"]
    rolled = scales.view(torch.uint8).view(len(call["w2"]), -1).roll(1, 0)
    call["w2_scale"] = rolled.view(scales.dtype).view(scales.shape)


def halve_the_scales(call):
    """As if gfx942's FP8 were taken for the other."""
    scales = call["w2_scale"]
    is_exponent = scales.dtype == torch.float8_e8m0fnu
    call["w2_scale"] = (
        (scales.view(torch.uint8) - 1).view(scales.dtype) if is_exponent else scales / 2
    )


def drop_the_last_expert(call):
    call["topk_weight"] = call["topk_weight"] * (call["topk_ids"] != len(call["w1"]) - 1)


def drop_the_last_slot(call):
    call["topk_weight"] = call["topk_weight"].index_fill(1, torch.tensor([-1]), 0)


def misplace_the_weights(call):
    call["topk_weight"] = call["topk_weight"].roll(1, 1)


def omit(name, call):
    del call[name]


@pytest.fixture
def spoil(newer_aiter, monkeypatch):
    """Makes `fused_moe` wrong, by changing its arguments."""
    module = sys.modules["aiter.fused_moe"]
    right = module.fused_moe

    def install(mistake):
        def wrong(**call):
            mistake(call)
            return right(**call)

        wrong.__signature__ = inspect.signature(right)
        monkeypatch.setattr(module, "fused_moe", wrong)

    return install


def excess_of(weights):
    return experts_check.experts(AiterExperts(weights, MI350), MI350, weights)


@pytest.mark.parametrize(
    "format, mistake",
    [
        (format, mistake)
        for format in ("bf16", "FP8 blocks", "MXFP4")
        for mistake in (
            swap_gate_and_up,
            leave_unshuffled,
            drop_the_last_expert,
            drop_the_last_slot,
            misplace_the_weights,
            *(() if format == "bf16" else (take_the_next_experts_scales, halve_the_scales)),
        )
    ],
)
def test_a_wrong_kernel_fails(spoil, format, mistake):
    spoil(mistake)
    assert excess_of(random_experts(format, max_tokens=1)) > 1.5


@pytest.mark.parametrize("format", ["GPT-OSS", "GPT-OSS, FP8 inputs"])
class TestGptOss:
    @pytest.mark.parametrize("argument", ["bias1", "bias2", "gate_mode"])
    def test_a_kernel_that_ignores_an_argument_fails(self, spoil, format, argument):
        spoil(functools.partial(omit, argument))
        assert excess_of(random_experts(format, count=5, slots=4)) > 1.5

    def test_a_kernel_without_the_clamp_fails(self, newer_aiter, monkeypatch, format):
        monkeypatch.setattr(stand_ins, "_swiglu", lambda a, b: a * (1.702 * a).sigmoid() * (b + 1))
        assert excess_of(random_experts(format, count=5, slots=4)) > 1.5


def test_a_kernel_that_only_the_largest_steps_get_is_checked(spoil):
    spoil(lambda call: len(call["topk_ids"]) > 32 and drop_the_last_expert(call))
    weights = random_experts("MXFP4", count=3, slots=2, max_tokens=32)
    assert excess_of(weights) <= 1 < excess_of(dataclasses.replace(weights, max_tokens=40))


def test_one_wrong_token_at_the_end_of_a_step_is_enough(spoil):
    def lose_the_tail(call):
        call["topk_weight"] = call["topk_weight"].clone()
        call["topk_weight"][1299:] = 0

    spoil(lose_the_tail)
    assert excess_of(random_experts("FP8 blocks", inner=128, count=1, slots=1, max_tokens=1300)) > 1


def test_every_size_of_step_runs_with_the_models_top_k(spoil):
    steps = []
    spoil(lambda call: steps.append(call["topk_ids"]))
    excess_of(random_experts("bf16", 128, 128, count=33, slots=3, max_tokens=300))
    ends_of_ranges = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 300]
    assert [len(ids) for ids in steps] == ends_of_ranges
    assert all(len(set(row)) == 3 for row in steps[-1].tolist())
    assert all(ids.max() == 32 for ids in steps) and steps[-1].min() == 0


def test_the_last_expert_is_reached_under_a_hosts_default_dtype(spoil):
    """In bfloat16, 257 is 256."""
    steps = []
    spoil(lambda call: steps.append(call["topk_ids"]))
    weights = random_experts("bf16", 8, 8, count=258, slots=2, max_tokens=1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert excess_of(weights) <= 1
    finally:
        torch.set_default_dtype(torch.float32)
    assert steps[0].max() == 257


def test_tritons_tiles_for_prefill_are_checked_too():
    weights = random_experts("FP8 per token", 32, 16, count=3, slots=2, max_tokens=64)
    right = TritonExperts(weights, INTERPRETER)

    def wrong_in_large_tiles(out, x, choice):
        right(out, x, choice)
        out *= 1.1 if choice.ids.numel() > 16 * 3 else 1

    vars(wrong_in_large_tiles).update(vars(right))
    assert experts_check.experts(right, INTERPRETER, weights) <= 1
    assert experts_check.experts(wrong_in_large_tiles, INTERPRETER, weights) > 1
