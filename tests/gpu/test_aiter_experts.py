"""Which experts and routers AITER gets, and that it gets them in the right layout."""

import dataclasses
import gc
import sys
import weakref

import pytest
import torch

from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.expert_layout import SWIGLU, padded_sizes
from atom_plugin.kernels.aiter.moe import AiterExperts
from atom_plugin.kernels.interface import (
    GELU_TANH,
    SILU,
    ExpertChoice,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases, experts_check
from atom_plugin.kernels.verify.checked import CheckedBackend
from atom_plugin.kernels.verify.measure import REFERENCE, mapped, normal
from atom_plugin.weights.sharding import even_share
from tests.gpu import aiter_bypass
from tests.gpu.expert_formats import BF16, CODINGS, MI300, MI350, meta_experts, random_experts
from tests.gpu.graphs.recorder import Graph
from tests.kernels.test_ops import check
from tests.models.families import edit_config
from tests.quantised import with_compressed_tensors
from tests.quantised.test_formats import write_gpt_oss
from tests.runner import Runner

pytestmark = pytest.mark.usefixtures("called")


@pytest.fixture(params=["PyPI's", "newer"])
def release(request):
    if request.param == "newer":
        request.getfixturevalue("newer_aiter")
    return request.param


@pytest.mark.parametrize(
    "gpu, format, hidden, inner, padded",
    [
        (MI300, "bf16", 200, 192, {"PyPI's": 256, "newer": 192}),
        (MI300, "FP8 per token", 256, 192, {"PyPI's": 256, "newer": 192}),
        (MI350, "FP8 static", 320, 96, {"PyPI's": 128, "newer": 128}),
        (MI300, "FP8 blocks", 320, 192, {"PyPI's": 256, "newer": 256}),
        (MI350, "MXFP4", 256, 192, {"PyPI's": 256, "newer": 256}),
        (MI350, "MXFP4", 256, 384, {"PyPI's": 512, "newer": 384}),
        (MI350, "GPT-OSS", 320, 352, {"PyPI's": 512, "newer": 512}),
        (MI350, "GPT-OSS, FP8 inputs", 320, 224, {"PyPI's": 256, "newer": 256}),
    ],
    ids=lambda each: getattr(each, "arch", "" if isinstance(each, dict) else None),
)
def test_widths_that_need_padding(release, gpu, format, hidden, inner, padded):
    weights = random_experts(format, hidden, inner, count=3, slots=2)
    assert padded_sizes(weights).inner == padded[release]
    assert experts_check.experts(AiterExperts(weights, gpu), gpu, weights) <= 1


def run(op, weights, tokens):
    x = normal(BF16, tokens, weights.down.weight.shape[1])
    ids = torch.tensor([[2, 0]] * tokens, dtype=torch.int32)
    out = torch.empty_like(x)
    op(out, x, ExpertChoice(x, ids, ids + 0.5))
    return out


@pytest.mark.parametrize("first_rank", [True, False])
def test_gpt_oss_keeps_its_16_bit_inputs_in_prefill(release, first_rank):
    weights = random_experts("GPT-OSS", 320, 96, count=3, slots=2)
    if not first_rank:
        weights = dataclasses.replace(weights, down=Projection(weights.down.weight))
    found = run(AiterExperts(weights, MI350), weights, 256)
    wanted = run(REFERENCE.experts(weights), weights, 256)
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[BF16]


def test_a_release_that_can_writes_straight_into_the_callers_buffer(newer_aiter, monkeypatch):
    module, returned = sys.modules["aiter.fused_moe"], []
    fused_moe = module.fused_moe

    def noting(**keywords):
        returned.append(fused_moe(**keywords))
        return returned[-1]

    noting.__signature__ = fused_moe.__signature__
    monkeypatch.setattr(module, "fused_moe", noting)
    weights = random_experts("FP8 blocks", count=3, slots=2)
    assert run(AiterExperts(weights, MI300), weights, 5) is returned[0]


@pytest.mark.parametrize("format", ["bf16", "FP8 blocks", "FP8 static", "MXFP4", "GPT-OSS"])
def test_the_weights_are_held_once(format):
    weights, given = random_experts(format, count=3, slots=2), []
    op = AiterExperts(weights, MI350)
    mapped(weights, given.append)
    given_bytes = sum(part.nbytes for part in given)
    large = [weakref.ref(part.untyped_storage()) for part in given if part.nbytes > 4096]
    del weights, given
    gc.collect(0)
    assert large and not any(storage() for storage in large)
    held = [part for part in op._arguments.values() if isinstance(part, torch.Tensor)]
    assert sum(part.untyped_storage().nbytes() for part in held) <= 1.02 * given_bytes


@pytest.mark.parametrize(
    "gpu, format, changes, reason",
    [
        (MI300, "MXFP4", {}, "gfx942 has no MXFP4 in hardware"),
        (MI300, "GPT-OSS", {}, "gfx942 has no MXFP4 in hardware"),
        (MI350, "MXFP4 weights", {}, "inputs that are quantised as the weights are"),
        (MI350, "INT8 per token", {}, "INT8"),
        (MI350, "W8A8", {}, "INT8"),
        (MI350, "INT4 weights", {}, "INT4"),
        (MI350, "W4A8", {"gating": SWIGLU}, "INT4"),
        (MI350, "bf16", {"gating": SWIGLU}, "clamped experts take MXFP4"),
        (MI350, "bf16", {"gating": GELU_TANH}, "gate is SiLU"),
        (MI350, "GPT-OSS", {"gating": dataclasses.replace(SWIGLU, limit=8.0)}, "as GPT-OSS's is"),
        (MI350, "GPT-OSS", {"gating": SILU}, "only its clamped experts have biases"),
    ],
)
def test_what_it_has_no_kernel_for(gpu, format, changes, reason):
    weights = dataclasses.replace(meta_experts(format, 256, 256, 3, 2), **changes)
    with pytest.raises(Unsupported, match=reason):
        AiterBackend(gpu).experts(weights)


def test_scales_for_each_output_and_group_are_left_to_triton():
    weights = random_experts("FP8 blocks", count=2, slots=2)
    weights.up.weight.scales[1, 255, 0] *= 2
    with pytest.raises(Unsupported, match="blocks of 128 outputs"):
        AiterExperts(weights, MI300)


@dataclasses.dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    count: int
    routing: Routing
    format: str


def sigmoid(count, scale, **groups):
    correction = torch.linspace(0, 0.1, count)
    return Routing(8, scale=scale, correction_bias=correction, shared=1, **groups)


_R1 = Model(7168, 2048, 256, sigmoid(256, 2.5, n_group=8, topk_group=4), "FP8 blocks")
_QWEN3 = Model(4096, 1536, 128, Routing(8), "FP8 blocks")
_GPT_OSS = Model(2880, 2880, 128, Routing(4), "GPT-OSS")
MODELS = {
    "DeepSeek-R1": _R1,
    "DeepSeek-V3.2": dataclasses.replace(_R1, format="FP8 powers of two"),
    "Kimi-K2": Model(7168, 2048, 384, sigmoid(384, 2.827), "FP8 blocks"),
    "GLM-5": Model(6144, 2048, 256, sigmoid(256, 2.5), "FP8 blocks"),
    "Qwen3-235B": _QWEN3,
    "GPT-OSS-120B": _GPT_OSS,
}
REQUANTISED = {
    f"{name} in {format}": dataclasses.replace(MODELS[name], format=format)
    for name in ("DeepSeek-R1", "Kimi-K2", "GLM-5", "Qwen3-235B")
    for format in ("bf16", "FP8 per token", "FP8 static", "MXFP4")
} | {"GPT-OSS-120B by Quark": dataclasses.replace(_GPT_OSS, format="GPT-OSS, FP8 inputs")}


@pytest.mark.parametrize("gpu", [MI300, MI350], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize("model", (MODELS | REQUANTISED).values(), ids=MODELS | REQUANTISED)
def test_every_rank_of_a_real_model_gets_fused_moe_but_mxfp4_on_gfx942(gpu, model):
    backend = AiterBackend(dataclasses.replace(gpu, device=torch.device("meta")))
    group = getattr(CODINGS[model.format], "group", None)
    shares = [
        even_share("experts", model.inner, rank, size, [group] if group else [])
        for size in (4, 8)
        for rank in range(size)
    ]
    count, slots = model.count + model.routing.shared, model.routing.slots
    for inner in {sum(run.stop - run.start for run in share) for share in shares}:
        weights = meta_experts(model.format, model.hidden, inner, count, slots)
        with calls.assuming_all_present():
            if gpu is MI300 and group == 32:
                with pytest.raises(Unsupported, match="gfx942 has no MXFP4"):
                    backend.experts(weights)
            else:
                assert isinstance(backend.experts(weights), AiterExperts)


@pytest.mark.parametrize("name", ["DeepSeek-R1", "Kimi-K2", "GLM-5", "Qwen3-235B", "GPT-OSS-120B"])
def test_a_real_models_routing(name):
    model, before = MODELS[name], aiter_bypass.native_calls.total()
    shape = 3, 32, model.count, model.routing, model is _GPT_OSS
    check(cases.router, AiterBackend(MI300), torch.float32, BF16, *shape)
    assert aiter_bypass.native_calls.total() == before + 1


def test_a_long_step_is_routed_by_the_kernel_that_was_checked():
    routing = dataclasses.replace(sigmoid(40, 1.0), renormalize=False)
    check(cases.router, AiterBackend(MI300), torch.float32, BF16, 850, 16, 40, routing)


def test_a_routing_that_would_abort_the_process_is_left_to_triton():
    with pytest.raises(Unsupported, match="1, 2, 4 or 8 groups"):
        cases.router(AiterBackend(MI300), BF16, 3, 32, 48, sigmoid(48, 1, n_group=3, topk_group=2))


@pytest.mark.parametrize("format", ["FP8 blocks", "GPT-OSS"])
def test_routing_and_experts_replay_from_a_graph(release, format):
    backend, make = AiterBackend(MI350), cases.Inputs(REFERENCE, BF16)
    route = backend.router(make.projection(4, 320, bias=True), Routing(2, shared=1))
    experts = backend.experts(random_experts(format, 320, 96, count=5, slots=3))
    x, out = make.normal(2, 320), make.normal(2, 320)
    choice = ExpertChoice(torch.zeros(2, 4), torch.zeros(2, 3).int(), torch.zeros(2, 3))

    def step():
        route(choice, x)
        experts(out, x, choice)

    graph = Graph()
    with graph.capture():
        step()
    x.copy_(make.normal(2, 320))
    graph.replay()
    replayed = out.clone()
    step()
    assert torch.equal(replayed, out)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_checkpoints_experts_load_on_to_fused_moe(newer_aiter, tmp_path, family):
    """Layer by layer, since in a whole model a last bit can change a later choice of experts."""
    if family == "gpt_oss":
        edit_config(write_gpt_oss(tmp_path), swiglu_limit=7.0)
    else:
        with_compressed_tensors.write(tmp_path, family, "FP8_BLOCK")
    checked, errors = CheckedBackend([AiterBackend(MI350)], MI350, forced=True), []

    class Comparing(ReferenceBackend):
        def experts(self, weights):
            fused, reference = checked.experts(weights), super().experts(weights)

            def both(out, x, choice):
                fused(found := torch.empty_like(out), x, choice)
                reference(out, x, choice)
                errors.append(cases.error([found], [out]))

            return both

    Runner(tmp_path, Comparing(), BF16, context=16, sequences=2).logits(range(5, 17))
    (problem,) = checked.choices
    assert "max_tokens=32" in problem
    assert errors and max(errors) <= cases.TOLERANCE[BF16]
