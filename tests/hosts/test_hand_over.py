"""On a GPU, a model that is not ours gets the host's own model and attention, and our scheduler."""

import contextlib

import pytest

from atom_plugin.errors import AtomError
from tests.conftest import HOST
from tests.hosts.forks import config_only, logged, starter
from tests.hosts.quantised_configs import AWQ, FOREIGN, FP8, GPTQ, LLAMA, quantised
from tests.models.families import save_multimodal

OURS = dict.fromkeys(["model", "attention", "scheduler", "quantisation"], "atom_plugin")
HANDED_OVER = OURS | {"model": HOST, "attention": HOST}


def _who_serves_and_log(model, flags=""):
    with logged() as lines:
        return starter().who_serves(model, flags), lines


def test_a_model_with_features_that_we_refuse(on_rocm, tmp_path):
    """On our attention, its soft-capping and each of these flags would be refused."""
    gemma = config_only(tmp_path, "VaultGemmaForCausalLM", "vaultgemma", dtype="bfloat16")
    parts, (line,) = on_rocm(_who_serves_and_log, gemma, "--kv-cache-dtype fp8 --cpu-offload-gb 1")
    assert parts == HANDED_OVER
    assert "we have no VaultGemmaForCausalLM" in line and "Only the scheduler is ours" in line


def test_a_family_that_was_once_handed_over_is_never_refused_a_flag(on_rocm, tmp_path, llama):
    phi = config_only(tmp_path, "Phi3ForCausalLM", "phi3", dtype="bfloat16")
    assert on_rocm(_who_serves_and_log, phi)[0] == OURS
    parts, (line,) = on_rocm(_who_serves_and_log, phi, "--cpu-offload-gb 1")
    assert parts == HANDED_OVER and "drop --cpu-offload-gb" in line
    with pytest.raises(AtomError, match="drop --cpu-offload-gb"):
        on_rocm(_who_serves_and_log, llama, "--cpu-offload-gb 1")


def test_a_multimodal_model_whose_images_we_cannot_take_is_ours_only_without_them(
    on_rocm, tmp_path
):
    save_multimodal(tmp_path, "gemma3", "gemma3_text")
    parts, (line,) = on_rocm(_who_serves_and_log, tmp_path, "--language-model-only")
    assert parts == OURS and "only the text model" in line
    assert on_rocm(_log_of_start, tmp_path)[0].startswith("atom: we have no Gemma3ForConditional")


def _log_of_start(model):
    # vLLM goes on to load a processor for the images, which this checkpoint lacks.
    with logged() as lines, contextlib.suppress(OSError):
        starter().resolve(model)
    return lines


def _one_after_another(*models):
    return [starter().who_serves(model) for model in models]


def test_a_format_that_is_not_ours_and_then_one_that_is(on_rocm, tmp_path):
    awq, fp8 = quantised(tmp_path / "awq", LLAMA, FOREIGN), quantised(tmp_path / "fp8", LLAMA, FP8)
    assert on_rocm(_one_after_another, awq, fp8) == [HANDED_OVER | {"quantisation": HOST}, OURS]


@pytest.mark.parametrize(
    "method, asked",
    [
        (AWQ, "awq_marlin"),
        pytest.param(GPTQ, "gptq", marks=pytest.mark.slow),
        pytest.param(AWQ, "awq", marks=pytest.mark.slow),
        pytest.param(GPTQ, "gptq_marlin", marks=pytest.mark.slow),
        pytest.param(GPTQ, "moe_wna16", marks=pytest.mark.slow),
    ],
)
def test_int4_is_ours_under_the_hosts_names_for_it(on_rocm, tmp_path, method, asked):
    model, flag = quantised(tmp_path, LLAMA, method), f"--quantization {asked}"
    parts, lines = on_rocm(_who_serves_and_log, model, flag)
    said = [] if asked in ("awq", "gptq") else [f"atom: {flag} has no effect"]
    assert (parts, [line.rpartition(":")[0] for line in lines]) == (OURS, said)


def test_int4_was_once_handed_over_so_is_never_refused_a_flag(on_rocm, tmp_path):
    model = quantised(tmp_path, LLAMA, AWQ)
    parts, (*_, line) = on_rocm(_who_serves_and_log, model, "--cpu-offload-gb 1")
    assert parts == HANDED_OVER | {"quantisation": HOST} and "drop --cpu-offload-gb" in line


UNSCHEDULABLE = {
    "vllm": "--scheduler-cls vllm.v1.core.sched.async_scheduler.AsyncScheduler",
    "sglang": "--tokenizer-worker-num 2",
}


def test_a_flag_that_our_scheduler_refuses_leaves_it_all_to_the_host(on_rocm, tmp_path):
    awq, flags = quantised(tmp_path, LLAMA, FOREIGN), UNSCHEDULABLE[HOST]
    parts, (line,) = on_rocm(_who_serves_and_log, awq, flags)
    assert set(parts.values()) == {HOST}
    assert f"With {flags.split()[0]}, its scheduler too" in line
