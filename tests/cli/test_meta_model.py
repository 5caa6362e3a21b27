"""A config alone gives the model that its checkpoint would, and its bytes are counted right."""

import pytest
import torch

from atom_plugin.cli import meta_model
from atom_plugin.contract import Limits, Mesh
from atom_plugin.models.config_file import read_fields
from atom_plugin.models.loading import Source
from atom_plugin.weights.index import read_index
from tests.models.families import FAMILIES, save
from tests.quantised import with_compressed_tensors

pytestmark = pytest.mark.slow


def built(folder, index, rank=0, ranks=1):
    source, backend = Source(read_fields(str(folder)), index), meta_model.reference_backend()
    limits = Limits(tokens=64, sequences=4, context=1)
    return meta_model.build(
        source, torch.bfloat16, backend, limits, Mesh(meta_model.Rank(rank, ranks))
    )


def assert_implied_as_stored(folder, *rank):
    real, implied = built(folder, read_index(str(folder)), *rank), built(folder, None, *rank)
    assert (implied.specs, implied.weight_bytes) == (real.specs, real.weight_bytes)
    assert list(implied.backend.choices) == list(real.backend.choices)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    assert_implied_as_stored(save(tmp_path, family))


@pytest.mark.parametrize(
    "family, preset, ignored",
    [
        ("llama", "FP8", ["re:.*layers.0.self_attn.k_proj"]),
        ("llama", "W8A16", []),
        ("deepseek_v3", "W8A8", ["re:.*shared_experts.*"]),
        ("glm_moe_dsa", "FP8_BLOCK", []),
    ],
)
def test_a_quantised_checkpoint_on_the_second_of_two_ranks(tmp_path, family, preset, ignored):
    assert_implied_as_stored(with_compressed_tensors.write(tmp_path, family, preset, ignored), 1, 2)


def test_the_bytes_are_the_checkpoints(tmp_path):
    index = read_index(str(save(tmp_path, "llama")))
    stored = 2 * sum(each.elements for each in index.values())
    assert stored <= built(tmp_path, index).weight_bytes <= 1.02 * stored
