"""vLLM's sampler on our kernels. It keeps its penalties, biases and masks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.sampler import CPUSampler, CPUSamplingStates

from atom_plugin.contract import Sampling
from atom_plugin.hosts.vllm import seams
from atom_plugin.kernels import selection
from atom_plugin.kernels.interface import NO_TOKEN
from atom_plugin.scheduling.ledger import NAN_TOKEN, NONE_ALLOWED_TOKEN


def install() -> None:
    kernel = selection.backend().sampler()

    def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
        return kernel.log_softmax(logits.float()).gather(-1, token_ids.long())

    def token_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
        return (logits >= logits.gather(-1, token_ids[:, None])).count_nonzero(-1)

    seams.SAMPLER.replace(AtomSampler)
    seams.LOGPROBS.replace(token_logprobs)
    seams.RANKS.replace(token_ranks)


class _States(CPUSamplingStates):
    """Only holds the parameters: the kernel applies them, with no copy of the logits."""

    def add_request(self, *args: Any, **kwargs: Any) -> bool:
        super().add_request(*args, **kwargs)
        return False

    def apply_temperature(self, *args: Any, **kwargs: Any) -> None:
        pass

    def apply_min_p(self, *args: Any, **kwargs: Any) -> None:
        pass


class AtomSampler(CPUSampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stock = self.sampling_states  # type: ignore[has-type]
        self.sampling_states = _States(stock.max_num_reqs, stock.vocab_size, stock.seeds.device)
        self._kernel = selection.backend().sampler()
        self._broken_rows = np.empty(0, dtype=np.intp)
        self._markers = np.empty(0, dtype=np.int64)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        output.sampled_token_ids.numpy()[self._broken_rows, 0] = self._markers
        return output

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        *context: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        mappings = expanded_idx_mapping, idx_mapping, idx_mapping_np
        logits = self.apply_sampling_params(logits, *mappings, pos, *context, skip_top_k_top_p=True)
        logits = logits.float()
        states = self.sampling_states
        columns = states.temperature_np, states.top_k_np, states.top_p_np, states.min_p_np
        requests = expanded_idx_mapping.numpy()
        temperature, top_k, top_p, min_p, seeds = (
            torch.from_numpy(column[requests]) for column in (*columns, states.seeds_np)
        )
        reports_filtered = return_logprobs and self.logprobs_mode.startswith("processed")
        kept = torch.empty_like(logits) if reports_filtered or self.return_sampling_mask else None
        sampling = Sampling(temperature, top_k, top_p, min_p, seeds, pos)
        tokens = self._kernel.sample(logits, sampling, kept)
        # Until their logprobs have been looked up, broken rows must hold a real token.
        (self._broken_rows,) = (tokens.numpy() == NO_TOKEN).nonzero()
        tokens.numpy()[self._broken_rows] = 0
        none_allowed = np.isneginf(logits.numpy()[self._broken_rows]).all(axis=-1)
        self._markers = np.where(none_allowed, NONE_ALLOWED_TOKEN, NAN_TOKEN)
        return tokens, logits if kept is None else kept
