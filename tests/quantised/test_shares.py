"""Ranks hold even shares of the experts, even where those are not whole groups."""

from unittest.mock import patch

import pytest
import torch

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.quantised import InputQuant
from atom_plugin.weights.sharding import even_share
from tests.models.test_families import ThreadRanks
from tests.quantised import with_compressed_tensors
from tests.quantised.models import PROMPTS, divergences, recorded
from tests.quantised.test_formats import on_two_ranks
from tests.runner import Runner


@pytest.mark.parametrize(
    "total, size, groups, widths",
    [
        (1536, 8, [128, 128], {192}),  # Qwen3-235B and MiniMax-M2
        (768, 4, [128, 128], {192}),
        (1280, 8, [128], {160}),
        (2048, 8, [128, 128], {256}),
        (1536, 8, [], {192}),
        (1536, 8, [32, 32], {192}),
        (2880, 8, [32], {352, 384}),  # GPT-OSS: no kernel takes less than 32
        (1408, 8, [128], {128, 256}),  # A piece would lie across two groups.
    ],
)
def test_each_input_is_held_once(total, size, groups, widths):
    shares = [even_share("experts", total, rank, size, groups) for rank in range(size)]
    held = [torch.cat([torch.arange(total)[run] for run in share]) for share in shares]
    assert sorted(torch.cat(held).tolist()) == list(range(total))
    assert set(map(len, held)) == widths
    for group in groups:
        assert all(len(each.unique()) == 1 for own in held for each in (own // group).split(group))


def test_more_ranks_than_groups():
    with pytest.raises(AtomError, match="experts is quantised in groups of 128"):
        even_share("experts", 768, 0, 8, [128])


@pytest.fixture(scope="module")
def three_blocks_wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    sizes = {"moe_intermediate_size": 384, "n_shared_experts": 1}
    return with_compressed_tensors.write(folder, "deepseek_v3", "FP8_BLOCK", **sizes)


def experts_of(folder, ranks=None, fields=None):
    """The first layer's, as its back end is given them."""
    backend = CpuBackend()
    with patch.object(backend, "experts", wraps=backend.experts) as factory:
        Runner(folder, backend, torch.float32, ranks=ranks, fields=fields)
    return factory.call_args_list[0].args[0]


def test_half_a_block_keeps_its_values_and_its_blocks_of_scales(three_blocks_wide):
    whole = experts_of(three_blocks_wide)
    for rank, own in enumerate(
        [[*range(128), *range(256, 320)], [*range(128, 256), *range(320, 384)]]
    ):
        part = experts_of(three_blocks_wide, ThreadRanks(rank, "ab", None))
        assert torch.equal(part.gate.weight.dense(), whole.gate.weight.dense()[:, own])
        assert torch.equal(part.up.weight.dense(), whole.up.weight.dense()[:, own])
        assert torch.equal(part.down.weight.dense(), whole.down.weight.dense()[..., own])
        assert part.down.weight.groups == [128, 128]
        assert all((each == each[:, :1]).all() for each in part.gate.weight.scales.split(128, 1))


def test_two_ranks_differ_from_one_only_in_that_half_blocks_input_scale(three_blocks_wide):
    """One rank is made to round the inputs of the last block in halves, as two do."""
    apply, starts = InputQuant.apply, [prompt[:4] for prompt in PROMPTS]

    def in_halves(input_quant, x, static_scale=None):
        pieces = x.split([256, 64, 64], dim=1) if x.shape[1] == 384 else [x]
        return torch.cat([apply(input_quant, piece, static_scale) for piece in pieces], dim=1)

    with patch.object(InputQuant, "apply", in_halves):
        wanted = list(
            map(Runner(three_blocks_wide, ReferenceBackend(), torch.float32).logits, starts)
        )
    whole, *found = on_two_ranks(three_blocks_wide, [PROMPTS[0], *starts])
    errors = torch.stack([(a - b).abs().max() for a, b in zip(wanted, found, strict=True)])
    assert errors.median() < 1e-4  # A tie can spoil a few.
    oracle, own = (each[: len(whole)] for each in recorded(three_blocks_wide))
    assert divergences(oracle, whole.log_softmax(-1)).mean() <= own.mean()
