"""Each flag works, or is logged as having no effect, or is refused, under either host."""

import json
import shlex

import pytest
import yaml

from atom_plugin.errors import AtomError
from atom_plugin.hosts.flags import FlagTable, NoEffect
from tests.conftest import HOST
from tests.hosts.forks import logged, starter
from tests.hosts.quantised_configs import FOREIGN, FP8, GPT2, LLAMA, quantised

# As in AMD's recipes for ROCm/ATOM.
RECIPE = {
    "vllm": {
        "--load-format": "fastsafetensors",
        "--attention-backend": "ROCM_AITER_FA",
        "--compilation-config": """'{"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"}'""",
        "--allow-deprecated-quantization": "",
        "--additional-config": """'{"other": 1}'""",
    },
    "sglang": {
        "--load-format": "fastsafetensors",
        "--attention-backend": "aiter",
        "--dsa-decode-backend": "tilelang",
        "--sampling-backend": "pytorch",
        "--enable-torch-compile": "",
        "--disable-shared-experts-fusion": "",
        "--model-loader-extra-config": """'{"other": 1}'""",
    },
}[HOST]


def test_every_flag_of_this_host_has_an_outcome(in_host):
    assert in_host(starter().unknown_flags) == []


def test_a_flag_that_is_new_to_us_is_refused():
    table = FlagTable("port", {NoEffect.ATTENTION: "attention_*"}, {NoEffect.KERNELS: "moe_*"})
    assert table.review(["port", "attention_tile", "moe_tile"], ours=False) == ["attention_tile"]
    with pytest.raises(AtomError, match="do not know what --skip-layers would do"):
        table.review(["port", "skip_layers"], ours=True)


def _log_of_start(model, flags, env=()):
    with logged() as lines:
        starter().resolve(model, flags, env)
    return lines


@pytest.mark.parametrize("machine", ["in_host", "on_rocm"])
def test_a_flag_with_no_effect_gets_one_line(request, machine, llama):
    run = request.getfixturevalue(machine)
    assert run(_log_of_start, llama, "") == []
    flags = " ".join(f"{flag} {value}" for flag, value in RECIPE.items())
    lines = run(_log_of_start, llama, flags)
    assert all("has no effect" in line for line in lines)
    assert sorted(line.split()[1] for line in lines) == sorted(RECIPE)


def test_our_attention_serves_whichever_is_named(on_rocm, llama):
    flags = f"--attention-backend {RECIPE['--attention-backend']}"
    assert set(on_rocm(starter().who_serves, llama, flags).values()) == {"atom_plugin"}


def test_the_variables_of_amds_plugin_get_one_line(in_host, llama):
    (line,) = in_host(
        _log_of_start, llama, "", {"ATOM_V4_BACKEND": "1", "ATOM_USE_TRITON_MOE": "0"}
    )
    assert "no effect: ATOM_V4_BACKEND, ATOM_USE_TRITON_MOE" in line


def _online_config_and_log(model, flags):
    with logged() as lines:
        return starter().served_model(model, flags)[0].get("online_quant_config"), lines


def asking_for(online, **others):
    return (
        f"{starter().EXTRAS} {shlex.quote(json.dumps({'online_quant_config': online, **others}))}"
    )


ONLINE = {"global_quant_config": "ptpc_fp8", "exclude_layer": ["lm_head"]}


@pytest.mark.parametrize("machine", ["in_host", "on_rocm"])
def test_quantisation_at_load_reaches_our_model(request, machine, tmp_path):
    run, model = request.getfixturevalue(machine), quantised(tmp_path, LLAMA, FP8)
    assert run(_online_config_and_log, model, asking_for(ONLINE)) == (ONLINE, [])
    flags = f"--quantization atom_mxfp4 {asking_for({'exclude_layer': '*attn*'}, other=1)}"
    online, (line,) = run(_online_config_and_log, model, flags)
    assert online == {"global_quant_config": "mxfp4", "exclude_layer": "*attn*"}
    assert f"{starter().EXTRAS} has no effect" in line


def test_quantisation_at_load_from_a_yaml_config(in_host, llama, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(yaml.safe_dump({starter().EXTRAS[2:]: {"online_quant_config": ONLINE}}))
    assert in_host(_online_config_and_log, llama, f"--config {path}") == (ONLINE, [])


@pytest.mark.parametrize(
    "machine, family, method, cause",
    [
        ("in_host", GPT2, None, "we have no GPT2LMHeadModel"),
        ("on_rocm", LLAMA, FOREIGN, "format awq with version='gemv' is not supported"),
    ],
)
def test_a_hosts_model_is_not_quantised_at_load(request, tmp_path, machine, family, method, cause):
    model = quantised(tmp_path, family, method)
    with pytest.raises(AtomError, match=f"{cause}.* drop online_quant_config"):
        request.getfixturevalue(machine)(_log_of_start, model, asking_for(ONLINE))


def test_the_kv_dtype_may_be_the_models_own(in_host, llama):
    assert in_host(_log_of_start, llama, "--dtype bfloat16 --kv-cache-dtype bfloat16") == []
    with pytest.raises(AtomError, match=r"we take auto, the model's dtype, and for our own .* fp8"):
        in_host(_log_of_start, llama, "--dtype float16 --kv-cache-dtype bfloat16")
