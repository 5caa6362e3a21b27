"""What the gated delta net promises of its state, beyond agreeing with `reference`."""

from dataclasses import replace

import pytest
import torch

from atom_plugin.contract import DeltaNetSpec
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases, recurrent_cases
from atom_plugin.kernels.verify.measure import normal
from tests.kernels.backends import CPU_TIERS, LIBRARY, CpuBackend, cpu_backend
from tests.kernels.one_sequence import OneSequence

SPEC = DeltaNetSpec(2, 4, 20, 40, 4, torch.float32, max_drafts=3)
TOKENS = normal(torch.float32, 60, SPEC.input_size)


class StatePromises:
    """A back end joins by subclassing this with a `backend` fixture."""

    def check_same(self, backend, found, wanted):
        if backend.name == "cpu":
            assert torch.equal(found, wanted)
        assert cases.error([found], [wanted]) <= cases.TOLERANCE[torch.float32]

    def test_rejected_drafts_leave_no_trace(self, backend):
        wanted = OneSequence(backend, replace(SPEC, max_drafts=0)).run(TOKENS[:24], 0)
        sequence, found = OneSequence(backend, SPEC), []
        for accepted in (0, 3, 1, 0, 2, 3):
            cached = sum(map(len, found))
            step = TOKENS[cached : cached + 4].clone()
            step[1 + accepted :] = torch.nan
            found.append(sequence.run(step, cached)[: 1 + accepted])
        found.append(sequence.run(TOKENS[15:24], 15))
        self.check_same(backend, torch.cat(found), wanted)

    def test_a_slot_is_copied_onward_and_then_reused(self, backend):
        sequence = OneSequence(backend, SPEC, block_size=10)
        wanted = sequence.run(TOKENS[:13], 0, table=(0, 1))
        sequence.run(TOKENS[:10], 0, table=(1, 2))
        sequence.cache.memory[2] = sequence.cache.memory[1]
        sequence.run(TOKENS[30:33], 0, table=(1, 0))
        self.check_same(backend, sequence.run(TOKENS[10:13], 10, table=(0, 2)), wanted[10:])

    @pytest.mark.parametrize("cached", [4, 6])
    @pytest.mark.parametrize("tokens", [1, 9])
    def test_a_state_of_another_length_is_never_used(self, backend, cached, tokens):
        sequence = OneSequence(backend, SPEC)
        sequence.run(TOKENS[:5], 0)
        assert sequence.run(TOKENS[:tokens], cached).isnan().all()

    @pytest.mark.parametrize("tokens", [1, 9])
    def test_padding_writes_nothing(self, backend, tokens):
        sequence = OneSequence(backend, SPEC)
        assert not sequence.run(TOKENS[:tokens], 0, table=(0,)).any()
        assert sequence.cache.memory.isnan().all()

    def test_a_repeated_token_is_as_exact_as_any(self, backend):
        """Its keys are all equal, which is the worst case for a chunk's triangular system."""
        x = TOKENS[:1].repeat(40, 1)
        x[:, -2 * SPEC.value_heads : -SPEC.value_heads] = 9  # so each overwrites the last
        found, wanted = (
            OneSequence(each, SPEC).run(x, 0) for each in (backend, ReferenceBackend())
        )
        assert cases.error([found], [wanted]) <= cases.TOLERANCE[torch.float32]


class TestOnCpus(StatePromises):
    @pytest.fixture(params=["reference", *CPU_TIERS])
    def backend(self, request):
        return ReferenceBackend() if request.param == "reference" else cpu_backend(request.param)


@pytest.mark.parametrize(
    "table, cached, cause",
    [((3,), 0, "outside the cache"), ((-1,), 0, "outside the cache"), ((1,), 10, "block table")],
)
def test_a_bad_index_is_an_error(table, cached, cause):
    with pytest.raises(ValueError, match=cause):
        OneSequence(CpuBackend(None, LIBRARY), SPEC, block_size=10).run(TOKENS[:2], cached, table)


def test_the_number_of_threads_changes_no_bit():
    def run(threads):
        backend = CpuBackend(None, LIBRARY)
        backend.library.threads = threads
        spec = DeltaNetSpec(8, 16, 32, 64, 4, torch.bfloat16, max_drafts=3)
        return torch.cat(recurrent_cases.case(backend, spec, recurrent_cases.ragged_steps(3)))

    assert torch.equal(run(1), run(64))
