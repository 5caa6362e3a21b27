"""Mistral: Llama with a sliding window."""

from atom_plugin.models.llama import Llama


class Mistral(Llama):
    def sliding_window(self, layer: int) -> int | None:
        # transformers ignores these here, and vLLM obeys them.
        self.config.require(layer_types=None, llama_4_scaling=None, ada_rms_norm_t_cond=False)
        return self.config.get("sliding_window")
