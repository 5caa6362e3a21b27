"""Every op against `reference`. A back end joins by subclassing `Ops` with a `backend` fixture."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, DeltaNetSpec, Sampling
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    GELU_TANH,
    NO_TOKEN,
    SILU,
    ExpertChoice,
    Gating,
    LoraSpec,
    Projection,
    Routing,
)
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases, paged_cases, recurrent_cases, self_check
from tests.kernels.backends import CPU_TIERS, cpu_backend

REFERENCE = ReferenceBackend()
each_dtype = pytest.mark.parametrize("dtype", cases.TOLERANCE, ids=str)

BATCHES = {
    "empty": [],
    "first token": [(0, 1)],
    "long decode": [(300, 1)],
    "decodes": [(0, 1), (127, 1), (128, 1), (31, 1)],
    "ragged": [(0, 37), (140, 1), (5, 0), (100, 45), (15, 2)],
}
# A token and its drafts. Keys are split at 128, so there a split has none for the first tokens.
VERIFY_STEPS = {
    "one draft": [(127, 2), (0, 2), (200, 2)],
    "ragged": [(124, 8), (5, 0), (31, 1), (0, 3)],
    "beside a prompt": [(126, 5), (20, 9), (60, 1)],
}
each_coding = pytest.mark.parametrize("coding", cases.CODINGS.values(), ids=cases.CODINGS)
CLAMPED = Gating(1.702, 1.2, 1.0)


def grouped(count, **options):
    return Routing(3, correction_bias=torch.linspace(0.2, -0.1, count), **options)


# Each with its number of experts.
ROUTINGS = {
    "softmax": (32, Routing(8, scale=0.2)),
    "unnormalised": (7, Routing(2, renormalize=False)),
    "all": (3, Routing(3)),
    "sigmoid": (20, grouped(20, renormalize=False, shared=2)),
    "groups": (24, grouped(24, scale=2.5, n_group=4, topk_group=2, shared=1)),
    "softmax groups": (24, Routing(3, renormalize=False, n_group=6, topk_group=2)),
}


def check(case, backend, dtype, *args, **kwargs):
    found, wanted = (case(each, *args, **kwargs) for each in (backend, REFERENCE))
    assert cases.error(found, wanted) <= cases.TOLERANCE[dtype]


def check_coded(case, backend, dtype, *args, coding):
    """Under integer weights a CPU holds inputs in 16 bits, so fp32 has only fp16's bound."""
    narrowed = dtype == torch.float32 and coding.has_integer_weights and backend.name == "cpu"
    check(case, backend, torch.float16 if narrowed else dtype, dtype, *args, coding=coding)


def latent(dtype, heads=3, **options):
    return AttentionSpec(heads, 1, 56, 0.15, dtype, latent=40, **options)


def sampling(rows, device="cpu", top_p_of_whole=False, **given):
    columns = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seeds": 7} | given
    columns.setdefault("positions", range(rows))
    tensors = {name: torch.tensor(x).expand(rows).to(device) for name, x in columns.items()}
    return Sampling(**tensors, top_p_of_whole=top_p_of_whole)


def random_logits(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(1)) * 3


class Ops:
    @pytest.mark.parametrize(
        "spec",
        [
            DeltaNetSpec(1, 2, 20, 40, 4, torch.float32, max_drafts=3),
            DeltaNetSpec(1, 1, 128, 64, 4, torch.bfloat16),
            DeltaNetSpec(9, 9, 5, 3, 1, torch.float16, max_drafts=1),
        ],
        ids=lambda spec: str(spec.dtype),
    )
    def test_delta_net(self, backend, spec):
        steps = recurrent_cases.ragged_steps(spec.max_drafts)
        check(recurrent_cases.case, backend, spec.dtype, spec, steps)

    @each_dtype
    def test_lora(self, backend, dtype):
        gpu = Gpu(backend.device, backend.isa, 1)
        for spec in (LoraSpec(3, 20, 37, 530, dtype), LoraSpec(1, 1, 130, 7, dtype)):
            assert self_check.lora(backend.lora(spec), gpu, spec) <= 0.5

    @each_dtype
    def test_sigmoid_gate_and_multi_axis_rope(self, backend, dtype):
        gpu = Gpu(backend.device, backend.isa, 1)
        for arguments in ((dtype, 101, 101), (dtype, 101, 1)):
            assert self_check.sigmoid_gate(backend.sigmoid_gate(*arguments), gpu, *arguments) <= 0.5
        axes = torch.tensor([0, 1, 2, 0, 1], dtype=torch.int32)
        arguments = AttentionSpec(3, 1, 24, 1.0, dtype), torch.rand(50, 10), axes
        op = backend.multi_axis_rope(*arguments)
        assert self_check.multi_axis_rope(op, gpu, *arguments) <= 0.5

    @each_dtype
    @pytest.mark.parametrize("residual", [False, True])
    @pytest.mark.parametrize("tokens, width", [(0, 64), (1, 576), (19, 101)])
    def test_norm(self, backend, dtype, tokens, width, residual):
        check(cases.norm, backend, dtype, dtype, tokens, width, residual)

    @each_dtype
    @pytest.mark.parametrize("gated", [False, True])
    @pytest.mark.parametrize(
        "tokens, inputs, outputs, bias",
        [(0, 32, 32, True), (1, 576, 320, False), (17, 75, 53, True)],
    )
    def test_linear(self, backend, dtype, tokens, inputs, outputs, bias, gated):
        check(cases.linear, backend, dtype, dtype, tokens, inputs, outputs, bias, gated)

    @pytest.mark.parametrize("tokens", [1, 19])
    def test_few_outputs_of_many_inputs(self, backend, tokens):
        """A GPU splits the inputs, here unevenly."""
        check(
            cases.vocabulary, backend, torch.float32, torch.bfloat16, tokens, 9, 840, soft_cap=2.0
        )

    @pytest.mark.parametrize("coding", ["FP8 blocks", "INT4 reordered", "MXFP4 weights"])
    def test_few_quantised_outputs_of_many_inputs(self, backend, coding):
        coding = cases.CODINGS[coding]
        check_coded(cases.linear, backend, torch.float16, 2, 864, 9, True, coding=coding)

    @each_dtype
    def test_norm_of_each_head(self, backend, dtype):
        check(cases.head_norm, backend, dtype, dtype, 19, 24)

    @pytest.mark.parametrize("bias", [False, True])
    def test_scaled_linear(self, backend, bias):
        check(cases.linear, backend, torch.float32, torch.float32, 5, 40, 33, bias, scale=0.3)

    @each_dtype
    @pytest.mark.parametrize("tokens, routing", [(0, "softmax"), *((19, r) for r in ROUTINGS)])
    def test_router(self, backend, dtype, tokens, routing):
        shape, biased = (tokens, 45, *ROUTINGS[routing]), routing == "unnormalised"
        check(cases.router, backend, torch.float32, dtype, *shape, biased)

    @pytest.mark.parametrize("routing", ["softmax", "groups"])
    def test_a_broken_token_still_gets_distinct_experts(self, backend, routing):
        count, routing = ROUTINGS[routing]
        x = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [0]], device=backend.device)
        weights = x.new_zeros(4, routing.slots)
        choice = ExpertChoice(x.new_zeros(4, count), weights.int(), weights)
        backend.router(Projection(x.new_ones(count, 1)), routing)(choice, x)
        for ids in choice.ids.tolist():
            assert len(set(ids) & set(range(count + routing.shared))) == routing.slots
        assert weights[0, 0].isnan()
        assert choice.ids[3, :3].tolist() == [0, 1, 2]  # where scores are tied

    @each_dtype
    @pytest.mark.parametrize("gating", [SILU, CLAMPED], ids=["silu", "clamped"])
    @pytest.mark.parametrize(
        "shape", [(0, 32, 32, 4, 2), (1, 128, 64, 9, 3), (41, 75, 53, 4, 2)], ids=str
    )
    def test_experts(self, backend, dtype, shape, gating):
        check(cases.experts, backend, dtype, dtype, *shape, gating)

    @pytest.mark.parametrize("tokens, held, elsewhere", [(1, 1, 7), (3, 2, 6), (70, 4, 4)])
    def test_some_of_a_layers_experts(self, backend, tokens, held, elsewhere):
        shape = tokens, 128, 128, held, 2
        check(cases.experts, backend, torch.bfloat16, torch.bfloat16, *shape, elsewhere=elsewhere)

    @each_dtype
    @pytest.mark.parametrize("batch, sliding_window", [("long decode", None), ("ragged", 20)])
    def test_attention_sinks(self, backend, dtype, batch, sliding_window):
        spec = AttentionSpec(6, 2, 32, 0.2, dtype, sliding_window)
        check(paged_cases.attention, backend, dtype, spec, BATCHES[batch], sinks=True)

    @each_dtype
    @pytest.mark.parametrize("tokens, size, hidden", [(0, 32, 32), (1, 512, 64), (21, 307, 45)])
    def test_vocabulary(self, backend, dtype, tokens, size, hidden):
        embedded, logits = cases.vocabulary(backend, dtype, tokens, size, hidden)
        wanted = cases.vocabulary(REFERENCE, dtype, tokens, size, hidden)
        assert torch.equal(embedded.cpu(), wanted[0])
        assert cases.error([logits], wanted[1:]) <= cases.TOLERANCE[torch.float32]

    @each_dtype
    @pytest.mark.parametrize(
        "paging", [paged_cases.VLLM_PAGING, paged_cases.SGLANG_PAGING], ids=["v", "s"]
    )
    @pytest.mark.parametrize("batch", BATCHES)
    def test_attention(self, backend, dtype, batch, paging):
        spec = AttentionSpec(6, 2, 64, 0.125, dtype)
        check(paged_cases.attention, backend, dtype, spec, BATCHES[batch], paging)

    @each_dtype
    @pytest.mark.parametrize(
        "shape, options",
        [
            pytest.param((2, 2, 128, 0.1), {"rotary_width": 0}, id="no rotary"),
            pytest.param((4, 1, 80, 0.1), {"rotary_width": 20}, id="partial rotary"),
            pytest.param((7, 1, 22, 0.2), {}, id="odd sizes"),
            pytest.param((4, 2, 32, 0.2), {"padding": 3}, id="padded"),
        ],
    )
    def test_attention_variants(self, backend, dtype, shape, options):
        spec = AttentionSpec(*shape, dtype)
        check(paged_cases.attention, backend, dtype, spec, BATCHES["ragged"], **options)

    @pytest.mark.parametrize("sliding_window", [1, 20, 150])
    @pytest.mark.parametrize("batch", ["long decode", "ragged"])
    def test_sliding_window(self, backend, batch, sliding_window):
        spec = AttentionSpec(4, 2, 32, 0.2, torch.float32, sliding_window)
        check(paged_cases.attention, backend, spec.dtype, spec, BATCHES[batch])

    @pytest.mark.parametrize(
        "step, spec, sinks",
        [
            ("one draft", AttentionSpec(2, 2, 32, 0.2, torch.float16), False),
            ("ragged", AttentionSpec(7, 1, 22, 0.2, torch.float32), True),
            ("ragged", AttentionSpec(2, 1, 32, 0.2, torch.float32, sliding_window=3), False),
            ("ragged", AttentionSpec(2, 1, 32, 0.2, torch.float32, sliding_window=129), True),
            ("beside a prompt", AttentionSpec(3, 1, 32, 0.2, torch.bfloat16, fp8=True), False),
        ],
    )
    def test_verifying(self, backend, step, spec, sinks):
        step = VERIFY_STEPS[step]
        check(paged_cases.attention, backend, spec.dtype, spec, step, padding=1, sinks=sinks)

    @pytest.mark.parametrize("index_topk", [None, 7])
    def test_verifying_on_latents(self, backend, index_topk):
        spec, step = latent(torch.float32, index_topk=index_topk), [(126, 4), (0, 2)]
        check(paged_cases.attention, backend, spec.dtype, spec, step, padding=1)

    @each_dtype
    def test_norm_with_an_offset(self, backend, dtype):
        check(cases.norm, backend, dtype, dtype, 19, 101, True, weight_offset=1.0)

    @each_dtype
    def test_gelu(self, backend, dtype):
        check(cases.linear, backend, dtype, dtype, 17, 75, 53, True, True, gating=GELU_TANH)

    @pytest.mark.parametrize("cap", [0.4, 30.0])
    def test_soft_capped_logits(self, backend, cap):
        check(cases.vocabulary, backend, torch.float32, torch.bfloat16, 5, 77, 45, soft_cap=cap)

    @pytest.mark.parametrize(
        "dtype, cap, fp8",
        [
            (torch.float32, 50.0, False),
            (torch.float32, 1.5, True),
            (torch.bfloat16, 1.5, False),
            (torch.float16, 50.0, False),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("batch", ["long decode", "ragged"])
    def test_soft_capped_attention(self, backend, dtype, cap, fp8, batch):
        spec = AttentionSpec(4, 2, 32, 0.2, dtype, fp8=fp8, cache_scales=(0.7, 0.5), soft_cap=cap)
        check(paged_cases.attention, backend, dtype, spec, BATCHES[batch])

    @each_dtype
    def test_layer_norm(self, backend, dtype):
        check(cases.norm, backend, dtype, dtype, 19, 101, False, bias=True)

    @each_dtype
    @pytest.mark.parametrize("shape", [(0, 2, 32, 32), (1, 5, 20, 72), (19, 3, 45, 33)], ids=str)
    def test_head_linear(self, backend, dtype, shape):
        check(cases.head_linear, backend, dtype, dtype, *shape)

    @each_dtype
    @pytest.mark.parametrize("index_topk", [None, 135])
    @pytest.mark.parametrize("batch", ["empty", "long decode", "decodes", "ragged"])
    def test_latent_attention(self, backend, dtype, batch, index_topk):
        paging = paged_cases.SGLANG_PAGING if batch == "decodes" else paged_cases.VLLM_PAGING
        check(
            paged_cases.attention,
            backend,
            dtype,
            latent(dtype, index_topk=index_topk),
            BATCHES[batch],
            paging,
        )

    @pytest.mark.parametrize("index_topk", [None, 7])
    def test_latent_attention_at_its_real_width(self, backend, index_topk):
        spec = AttentionSpec(20, 1, 576, 0.05, torch.bfloat16, latent=512, index_topk=index_topk)
        check(paged_cases.attention, backend, spec.dtype, spec, [(40, 2), (3, 1)], padding=2)

    @pytest.mark.parametrize(
        "dtype, fp8",
        [*((each, False) for each in cases.TOLERANCE), (torch.bfloat16, True)],
        ids=str,
    )
    @pytest.mark.parametrize(
        "paging", [paged_cases.VLLM_PAGING, paged_cases.SGLANG_PAGING], ids=["v", "s"]
    )
    def test_indexer(self, backend, dtype, fp8, paging):
        spec = AttentionSpec(14, 1, 24, 1.0, dtype, latent=0, index_topk=20, fp8=fp8)
        step = [(17, 6), (300, 1), (5, 0), (126, 4), (0, 1)]
        found, wanted = (
            paged_cases.selection(each.indexer(spec), each.device, spec, step, paging)
            for each in (backend, REFERENCE)
        )
        assert torch.equal(found.cpu(), wanted)

    @each_dtype
    @pytest.mark.parametrize("batch", ["long decode", "ragged"])
    @pytest.mark.parametrize("is_latent", [False, True])
    def test_fp8_cache(self, backend, dtype, batch, is_latent):
        spec = AttentionSpec(4, 2, 44, 0.2, dtype, fp8=True, cache_scales=(0.7, 0.005))
        if is_latent:
            spec = latent(dtype, fp8=True, cache_scales=(0.7, 0.7))
        check(paged_cases.attention, backend, dtype, spec, BATCHES[batch])

    @each_dtype
    @each_coding
    @pytest.mark.parametrize("shape", [(1, 352, 70, False, True), (17, 160, 53, True)], ids=str)
    def test_quantised_linear(self, backend, dtype, coding, shape):
        check_coded(cases.linear, backend, dtype, *shape, coding=coding)

    @pytest.mark.parametrize("coding", ["FP8 static", "FP8 powers of two", "MXFP4"])
    def test_input_rounding(self, backend, coding):
        dtype = torch.bfloat16
        check(cases.input_rounding, backend, dtype, dtype, 256, cases.CODINGS[coding])

    @each_coding
    def test_quantised_experts(self, backend, coding):
        """In fp32, where the second rounding is all but sure to go the same way."""
        check_coded(cases.experts, backend, torch.float32, 9, 160, 96, 4, 2, CLAMPED, coding=coding)

    @pytest.mark.parametrize(
        "coding",
        ["FP8 blocks", "INT8 weights", "INT4 weights", "INT4 zero points", "W4A8", "MXFP4 weights"],
    )
    def test_quantised_vocabulary(self, backend, coding):
        check_coded(
            cases.vocabulary, backend, torch.float16, 5, 77, 160, coding=cases.CODINGS[coding]
        )

    @pytest.mark.parametrize("width", [1, 77, 5000])
    def test_log_softmax(self, backend, width):
        logits = random_logits(3, width)
        logits[1, 1::2] = -torch.inf
        found = backend.sampler().log_softmax(logits.to(backend.device)).cpu()
        torch.testing.assert_close(found, logits.double().log_softmax(-1).float())

    @pytest.mark.parametrize("width", [77, 1000])
    @pytest.mark.parametrize(
        "given",
        [
            {"temperature": 0.0},
            {"temperature": 1.7, "seeds": -5},
            {"top_k": 1},
            {"top_k": 12, "temperature": 2.0},
            {"top_k": 5000},
            {"top_p": 0.8},
            {"min_p": 0.05},
            {"top_k": 20, "top_p": 0.7, "min_p": 0.01, "temperature": 2.0},
            {"top_k": 20, "top_p": 0.7, "temperature": 2.0, "top_p_of_whole": True},
        ],
        ids=str,
    )
    def test_sampling(self, backend, width, given):
        logits = random_logits(24, width)
        logits[:, 3::7] = -torch.inf
        wanted_kept, kept = torch.empty_like(logits), torch.empty_like(logits).to(backend.device)
        wanted = REFERENCE.sampler().sample(logits, sampling(24, **given), wanted_kept)
        on_device = logits.to(backend.device), sampling(24, backend.device, **given)
        assert backend.sampler().sample(*on_device, kept).tolist() == wanted.tolist()
        assert backend.sampler().sample(*on_device).tolist() == wanted.tolist()
        torch.testing.assert_close(kept.cpu(), wanted_kept)

    def test_samples_follow_the_distribution(self, backend):
        wanted, draws = torch.tensor([0.5, 0.0, 0.3, 0.15, 0.05]), 4000
        logits = wanted.log().repeat(draws, 1).to(backend.device)
        tokens = backend.sampler().sample(logits, sampling(draws, backend.device)).cpu()
        deviation = (wanted * (1 - wanted) / draws).sqrt()
        assert ((tokens.bincount(minlength=5) / draws - wanted).abs() <= 4 * deviation).all()

    def test_greedy_ties_go_to_the_first(self, backend):
        logits = torch.zeros(1, 900)
        logits[0, [300, 301, 700]] = 1
        greedy = sampling(1, backend.device, temperature=0.0)
        assert backend.sampler().sample(logits.to(backend.device), greedy).tolist() == [300]

    @pytest.mark.parametrize("temperature", [0.0, 1.0])
    def test_a_broken_row_samples_nothing(self, backend, temperature):
        logits = random_logits(4, 300)
        logits[0, 17], logits[1, 299], logits[2] = torch.nan, torch.inf, -torch.inf
        how = sampling(4, backend.device, temperature=temperature)
        *broken, sound = backend.sampler().sample(logits.to(backend.device), how).tolist()
        assert broken == [NO_TOKEN] * 3 and sound >= 0


class TestCpu(Ops):
    @pytest.fixture(params=CPU_TIERS)
    def backend(self, request):
        return cpu_backend(request.param)
