"""A rank finds its own experts in each way that a quantised checkpoint stores them."""

import pytest

from tests.models.test_expert_parallel import check_two_replicas_against_one
from tests.quantised.test_formats import write_gpt_oss


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "W4A16"])
def test_one_by_one(checkpoint, preset):
    check_two_replicas_against_one(checkpoint("glm_moe_dsa", preset))


def test_all_as_one(tmp_path):
    check_two_replicas_against_one(write_gpt_oss(tmp_path, num_local_experts=8))
