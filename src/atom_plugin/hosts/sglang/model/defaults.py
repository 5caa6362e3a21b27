"""What our platforms for a CPU and for a GPU have in common.

SGLang imports this from inside its own imports, so the rest of it is imported only where needed.
"""

from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts.sglang import NAME


class OurDefaults:
    hooks_installed = False

    def apply_server_args_defaults(self, server_args: Any) -> None:
        if not self.hooks_installed:
            raise AtomError("SGLang loaded our platform but not our hooks: check SGLANG_PLUGINS")
        server_args.attention_backend = server_args.sampling_backend = NAME
        server_args.max_running_requests = server_args.max_running_requests or 256

    def get_default_attention_backend(self) -> str:
        return NAME

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from atom_plugin.hosts.sglang.model import kv_pools

        return {"mha": kv_pools.AtomKVPool, "mla": kv_pools.AtomLatentPool}.get(kind)
