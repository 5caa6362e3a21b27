"""Which back end gets each op, and the self-check that decides it."""

import logging
from dataclasses import replace

import pytest
import torch

from atom_plugin.contract import AttentionSpec
from atom_plugin.errors import AtomError
from atom_plugin.kernels import gpu, selection
from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.interface import ExpertWeights, LoraSpec, Projection, Routing
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.triton.sampler import BatchedSampler
from atom_plugin.kernels.verify.checked import CheckedBackend
from atom_plugin.log import logger
from atom_plugin.quantised import Element, InputQuant, Quantised
from tests.gpu import aiter_bypass
from tests.quantised import with_compressed_tensors
from tests.quantised.models import divergences
from tests.runner import Runner

WEIGHT = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))
CODED = Quantised(
    Element.FP8, WEIGHT.byte(), WEIGHT[:, :1], None, torch.float32, InputQuant(Element.FP8)
)
PROBLEMS = {
    "norm": (WEIGHT[0], 1e-5),
    "linear": (Projection(WEIGHT, WEIGHT[:, 0]),),
    "gated_linear": (Projection(WEIGHT), Projection(WEIGHT.flip(0))),
    "router": (Projection(WEIGHT), Routing(4)),
    "experts": (ExpertWeights(*map(Projection, WEIGHT.flatten()[:768].view(3, 4, 8, 8))),),
    "vocabulary": (WEIGHT,),
    "attention": (AttentionSpec(4, 4, 16, 0.25, torch.float32, sliding_window=40),),
    "input_rounding": (CODED,),
    "head_linear": (WEIGHT.view(4, 10, 32),),
    "indexer": (AttentionSpec(4, 1, 16, 1.0, torch.float32, latent=0, index_topk=8),),
    "lora": (LoraSpec(2, 8, 40, 32, torch.float32),),
    "sampler": (),
}


class Wrong(TritonBackend):
    """Real kernels, each with one plausible mistake."""

    name = "wrong"

    def norm(self, weight, eps, *options):
        return super().norm(weight, eps * 1000, *options)

    def linear(self, projection):
        return super().linear(Projection(projection.weight))

    def gated_linear(self, gate, up, gating):
        return super().gated_linear(up, gate, gating)

    def input_rounding(self, like):
        return torch.Tensor.copy_

    def head_linear(self, weight):
        return super().head_linear(weight.flip(0))

    def indexer(self, spec):
        op = super().indexer(spec)
        select = op.select
        op.select = lambda selected, q, weights, *cache: select(selected, q, weights.abs(), *cache)
        return op

    def router(self, projection, routing):
        return super().router(projection, Routing(routing.top_k, scale=1.01))

    def experts(self, weights):
        return super().experts(ExpertWeights(weights.up, weights.gate, weights.down))

    def vocabulary(self, table, *options):
        return super().vocabulary(table.half().float())

    def attention(self, spec, sinks):
        return super().attention(
            AttentionSpec(**vars(spec) | {"sliding_window": spec.sliding_window + 1})
        )

    def delta_net(self, spec, weights):
        return super().delta_net(spec, replace(weights, dt_bias=weights.dt_bias + 1))

    def lora(self, spec):
        op = super().lora(spec)
        load = op.load
        op.load = lambda slot, update: load(slot, update and update._replace(scale=1.0))
        return op

    def sampler(self):
        sampler = BatchedSampler()
        sampler.sample = lambda logits, sampling: logits.argmax(-1)
        return sampler


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    return caplog


def checked(*backends, forced=False):
    return CheckedBackend([each(INTERPRETER) for each in backends], INTERPRETER, forced)


@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_wrong_kernel_is_replaced_with_one_warning(kind, log):
    backend = checked(Wrong, TritonBackend)
    for _ in range(2):
        getattr(backend, kind)(*PROBLEMS[kind])
    (choice,) = backend.choices.values()
    assert choice.backend.name == "triton" and "times what is allowed" in choice.passed_over[0]
    (warning,) = (each for each in log.records if each.levelno == logging.WARNING)
    assert f"wrong's {kind}(" in warning.getMessage()


def test_a_forced_back_end_stops_instead():
    with pytest.raises(
        AtomError, match=r"wrong's norm\(float32\[32\], 1e-05, None, 0.0\) failed its self-check"
    ):
        checked(Wrong, TritonBackend, forced=True).norm(*PROBLEMS["norm"])


def test_a_kernel_that_raises_is_replaced():
    class Raising(TritonBackend):
        def norm(self, *_):
            return lambda *_: 1 / 0

    backend = checked(Raising)
    backend.norm(*PROBLEMS["norm"])
    (choice,) = backend.choices.values()
    assert isinstance(choice.backend, ReferenceBackend)
    assert "ZeroDivisionError" in choice.passed_over[0]


def test_attention_has_no_last_resort():
    with pytest.raises(AtomError, match=r"no kernel for attention.*heads of 512 exceed"):
        checked(TritonBackend).attention(AttentionSpec(1, 1, 512, 1.0, torch.float32))


def test_what_aiter_lacks_goes_to_triton_even_when_forced(log, monkeypatch):
    aiter_bypass.install()
    monkeypatch.setattr(dense_calls, "TRITON_ADD_NORM", calls.Call("aiter.ops.moved", "norm", ""))
    checked(AiterBackend, TritonBackend, forced=True).norm(*PROBLEMS["norm"])
    assert "runs on triton (aiter: aiter.ops.moved cannot be imported" in log.text


@pytest.mark.parametrize(
    "arch, asked, importable, names",
    [
        ("gfx942", None, True, ["aiter", "triton"]),
        ("gfx942", None, False, ["triton"]),
        ("gfx942", "triton", True, ["triton"]),
        ("sm90", None, True, ["triton"]),
    ],
)
def test_the_order_of_back_ends(monkeypatch, arch, asked, importable, names):
    monkeypatch.setattr(calls, "import_failure", lambda: None if importable else "no ROCm")
    backends = selection.gpu_backends(gpu.Gpu(INTERPRETER.device, arch, 4), asked)
    assert [backend.name for backend in backends] == names


def test_forcing_an_aiter_that_cannot_be_imported(monkeypatch):
    monkeypatch.setattr(calls, "import_failure", lambda: "no ROCm")
    with pytest.raises(AtomError, match="ATOM_BACKEND=aiter, but no ROCm"):
        selection.gpu_backends(INTERPRETER, "aiter")


@pytest.fixture
def machine(monkeypatch):
    def answer(asked="", amd=False, usable=False, hip=None):
        monkeypatch.setenv("ATOM_BACKEND", asked)
        monkeypatch.setattr(gpu, "amd_gpu_present", lambda: amd)
        monkeypatch.setattr(gpu, "torch_has_gpu", lambda: usable)
        monkeypatch.setattr(gpu, "interpreting", lambda: False)
        monkeypatch.setattr(torch.version, "hip", hip)
        return selection.on_gpu()

    return answer


def test_a_usable_gpu_is_taken_without_a_flag(machine):
    assert machine(usable=True)
    assert not machine()
    assert not machine("cpu", usable=True)


def test_an_amd_gpu_that_torch_cannot_use_stops_start_up(machine):
    with pytest.raises(AtomError, match=r"docker build.*ATOM_BACKEND=cpu"):
        machine(amd=True)
    with pytest.raises(AtomError, match="rocminfo"):
        machine(amd=True, hip="7.2")
    assert not machine("cpu", amd=True)


def test_a_gpu_back_end_needs_a_gpu(machine):
    with pytest.raises(AtomError, match="ATOM_BACKEND=triton needs a GPU"):
        machine("triton")


def test_an_amd_gpu_is_found_through_its_driver(tmp_path, monkeypatch):
    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    for name in gpu._VISIBILITY:
        monkeypatch.delenv(name, raising=False)
    write("dev/kfd")
    write("sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0\n")
    assert not gpu.amd_gpu_present(tmp_path)
    write("sys/class/kfd/kfd/topology/nodes/1/properties", "cpu_cores_count 0\nsimd_count 1216\n")
    assert gpu.amd_gpu_present(tmp_path)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert not gpu.amd_gpu_present(tmp_path)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES")
    (tmp_path / "dev/kfd").unlink()
    assert not gpu.amd_gpu_present(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_quantised_sparse_model_passes_its_self_checks(tmp_path, dtype):
    """Every op goes to the first back end, and what they then compute is the reference's."""
    with_compressed_tensors.write(tmp_path, "glm_moe_dsa", "FP8_BLOCK")
    backend = CheckedBackend([TritonBackend(INTERPRETER)], INTERPRETER, forced=True)
    found, wanted = (
        Runner(tmp_path, each, dtype, fp8_cache=True).logits([5, 6]).log_softmax(-1)
        for each in (backend, ReferenceBackend())
    )
    assert {choice.backend.name for choice in backend.choices.values()} == {"triton"}
    kinds = {problem.partition("(")[0] for problem in backend.choices}
    assert {"indexer", "head_linear", "input_rounding"} < kinds
    assert divergences(wanted, found).max() < 2**-8  # steps of a sixteenth, squared
