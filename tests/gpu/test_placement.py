"""The pretended card tells its tensors from the host's, by torch's rules."""

import pytest
import torch

from tests.gpu.graphs import placement, recorder
from tests.gpu.graphs.placement import CARD, HOST


@pytest.fixture(autouse=True)
def card():
    with placement.enforced():
        yield


def _by_default():
    with torch.device("cuda"):
        return torch.ones(2)


@pytest.mark.parametrize(
    "make, device",
    [
        (lambda card, host: _by_default(), CARD),
        (lambda card, host: card[1:].float() * torch.tensor(2), CARD),
        (lambda card, host: card.new_empty(3), CARD),
        (lambda card, host: card[host], CARD),
        (lambda card, host: host.to(card), CARD),
        (lambda card, host: torch.as_tensor(host, device=card.device), CARD),
        (lambda card, host: recorder.launch("kernel", lambda x: x + torch.ones(2), card), CARD),
        (lambda card, host: card.cpu(), HOST),
        (lambda card, host: host.copy_(card), HOST),
        (lambda card, host: torch.ones_like(card, device="cpu"), HOST),
    ],
)
def test_where_a_result_lies(make, device):
    card, host = torch.arange(2, device="cuda"), torch.arange(2)
    result = make(card, host)
    assert (result.device, result.is_cuda, result.is_cpu) == (
        device,
        device == CARD,
        device == HOST,
    )
    assert (card.device, host.device) == (CARD, HOST)


@pytest.mark.parametrize(
    "op",
    [
        lambda card, host: card + host,
        lambda card, host: host[card],
        lambda card, host: torch.cat([card, host]),
        lambda card, host: recorder.launch("kernel", lambda **_: None, x=card, y=host),
    ],
)
def test_an_op_on_two_devices_fails(op):
    with pytest.raises(RuntimeError, match="two devices"):
        op(torch.arange(2, device="cuda"), torch.arange(2))
