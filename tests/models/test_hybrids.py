"""What only the families with recurrent layers have. test_families.py has the rest."""

import pytest
import torch

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from tests.models.families import TOKENS, save
from tests.models.test_families import ThreadRanks
from tests.runner import Runner


def test_drafts_are_verified_as_a_plain_run_would_compute_them(tmp_path):
    save(tmp_path, "qwen3_next")
    wanted = Runner(tmp_path, CpuBackend(), torch.bfloat16).logits(TOKENS[:40])
    runner, done = Runner(tmp_path, CpuBackend(), torch.bfloat16, drafts=3), 20
    runner.step([TOKENS[:done]])
    for accepted in (0, 3, 1, 2, 0, 0, 3):
        kept = TOKENS[done : done + 1 + accepted]
        (logits,) = runner.step([kept + [7] * (3 - accepted)])
        assert torch.equal(logits[: len(kept)], wanted[done : done + len(kept)])
        runner.reject([3 - accepted])
        done += len(kept)


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"linear_num_key_heads": 3}, "linear_num_value_heads=4 is not a multiple"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d.weight has shape \[240, 1, 4\]"),
        ({"linear_key_head_dim": 0}, "linear_key_head_dim=0 is not a positive"),
        ({"layer_types": ["sliding_attention"] * 4}, r"layer_types\[0\]='sliding_attention'"),
        ({"attn_output_gate": False}, "attn_output_gate=False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, fields, cause):
    fields = read_fields(str(save(tmp_path, "qwen3_5_text"))) | fields
    with pytest.raises(AtomError, match=cause):
        Runner(tmp_path, CpuBackend(), torch.float32, fields=fields)


def test_recurrent_heads_that_cannot_be_split(tmp_path):
    save(tmp_path, "qwen3_5_text")
    with pytest.raises(AtomError, match=r"2 key heads of the recurrent .* 6 ranks.* can: 1, 2$"):
        Runner(tmp_path, CpuBackend(), torch.float32, ranks=ThreadRanks(0, "abcdef", 0))
