"""No key of a config is silently ignored, and no default stands in for a value."""

import pytest
import torch

from atom_plugin.errors import ConfigError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from tests.hosts.forks import logged
from tests.models.families import FAMILIES, save
from tests.runner import Runner

SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


def load(folder, family, **changes):
    fields = read_fields(str(save(folder, family))) | changes
    return Runner(folder, CpuBackend(), torch.float32, fields=fields)


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("llama", SLIDING, "sliding_window=24 with layer_types is not supported for Llama"),
        ("granitemoe", {"sliding_window": 24}, "sliding_window=24 is not supported"),
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("qwen2", {"scale_emb": 12}, "scale_emb"),
        ("gpt_oss", {"hidden_act_alpha": 1.0}, "hidden_act_alpha"),
        ("deepseek_v3", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("glm_moe_dsa", {"use_index_cache": False}, "use_index_cache disagree"),
        ("glm_moe_dsa", {"index_topk_freq": 3}, "indexer_types and index_topk_freq disagree"),
        ("llama", {"rope_parameters": {"rope_type": "default"}}, "lacks rope_theta"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "lacks routed_scaling_factor"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta=0 is not"),
        ("llama", {"rope_parameters": {"rope_theta": "10000"}}, "rope_theta='10000' is not"),
        ("llama", {"rms_norm_eps": -1e-5}, "rms_norm_eps=-1e-05 is not"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps=nan is not"),
        ("llama", {"tie_word_embeddings": "false"}, "is not true or false"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers=0 is not"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, family, **changes)


@pytest.mark.parametrize(
    "window", [{"sliding_window": 512}, {"layer_types": ["full_attention"] * 2}]
)
def test_a_window_that_never_closes_is_no_obstacle(tmp_path, window):
    wanted = load(tmp_path, "llama").logits([1, 2, 3])
    assert torch.equal(load(tmp_path, "llama", **SLIDING | window).logits([1, 2, 3]), wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_nothing_reads_get_one_line(tmp_path, family):
    with logged() as lines:
        load(tmp_path, family, unsloth_version="1", trained_by="someone")
    assert lines == ["atom: these keys of config.json have no effect: trained_by, unsloth_version"]
