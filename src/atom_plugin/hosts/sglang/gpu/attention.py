"""Our attention inside SGLang's decode graphs."""

from typing import Any

from atom_plugin.contract import Batch
from atom_plugin.hosts.sglang.model.attention import AtomAttentionBackend


class AtomGpuAttentionBackend(AtomAttentionBackend):
    # With drafts, SGLang would wait for each step's lengths, and the GPU then for our launches.
    needs_cpu_seq_lens = False

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Show the plan the widest block table now, since a captured graph cannot follow it."""
        widest, nothing = self.slots_by_request[:0, :: self.page_size], self._counting[:0]
        self._update_plans(Batch(self._counting[:1], nothing, nothing, widest, nothing, 0), nothing)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """A replay's padding has no slots, so it writes nothing."""
        self.init_forward_metadata(forward_batch)
