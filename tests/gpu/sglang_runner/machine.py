"""Makes a server's process see an MI300X, so that SGLang and the plugin take their GPU paths."""

import os

from atom_plugin.hosts.cards import CARDS, answer_device_queries, leave_gpu_libraries_empty
from atom_plugin.hosts.sglang import plugin
from atom_plugin.kernels import gpu
from tests.gpu.sglang_runner import runtime

_CARD = CARDS["mi300x"]
# SGLang's own fallbacks, for what would reach the card without going through Python's torch.
_WITHOUT_COMPILED_CODE = {
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    "TORCHDYNAMO_DISABLE": "1",
}


def install():
    os.environ.update(_WITHOUT_COMPILED_CODE)
    answer_device_queries(_CARD)
    leave_gpu_libraries_empty()
    gpu.interpreting = lambda: False  # or we would have the host run on the CPU
    register = plugin.register

    def register_on_the_card():
        from atom_plugin.hosts.sglang.dry_run import CARD_MEMORY

        CARD_MEMORY.replace(lambda: _CARD.memory >> 20)
        register()
        runtime.install(_CARD)  # only now, since torch lists its own functions as it is imported

    plugin.register = register_on_the_card
