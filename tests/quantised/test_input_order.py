"""An input order stays with its matrix, whatever is done to the matrix's outputs."""

import functools

import pytest
import torch

from atom_plugin.quantised import Element, InputOrder, Quantised, alike, combine, side_by_side


def matrix(seed=None):
    codes, order = torch.randint(256, (6, 32), dtype=torch.uint8), None
    if seed is not None:
        indices = torch.randperm(64, generator=torch.Generator().manual_seed(seed))
        order = InputOrder(indices.int(), 64)
    return Quantised(Element.INT4, codes, torch.rand(6, 2), 32, torch.float32, input_order=order)


@pytest.mark.parametrize("index", [1, slice(1, 3), (..., slice(0, 6, 2), slice(None)), ([2, 0],)])
def test_each_expert_keeps_its_own_or_has_none(index):
    each = [matrix(0), matrix(), matrix(1)]
    experts = combine([combine(each[:2], torch.stack), combine(each[2:], torch.stack)], torch.cat)
    assert torch.equal(experts[index].dense(), torch.stack([x.dense() for x in each])[index])


def test_outputs_join_only_in_one_order():
    pair = [matrix(0), matrix(0)]
    assert torch.equal(combine(pair, torch.cat).dense(), torch.cat([x.dense() for x in pair]))
    assert not alike(matrix(0), matrix(1)) and not alike(matrix(0), matrix())
    experts = [combine([matrix(0), matrix(seed)], torch.stack) for seed in (0, 1)]
    with pytest.raises(ValueError, match="different input orders"):
        combine(experts, functools.partial(torch.cat, dim=-2))


def test_it_moves_with_its_matrix():
    assert matrix(0).to(torch.device("meta")).input_order.indices.is_meta


def test_its_inputs_are_neither_cut_nor_joined():
    with pytest.raises(ValueError, match="input order"):
        matrix(0).columns(slice(0, 32))
    with pytest.raises(ValueError, match="input orders"):
        side_by_side([matrix(0), matrix(0)])
