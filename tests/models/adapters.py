"""LoRA adapters that PEFT writes, PEFT's own model as their oracle, and our model under them."""

import peft
import torch

from atom_plugin.contract import LoraLimits
from atom_plugin.hosts.adapters import AdapterCache, AdapterKey
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.model import Part, Uses
from tests import oracle
from tests.runner import Runner

TOKENS = list(range(5, 45))
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"down_proj": 19, r"layers\.1\.self_attn\.o_proj": 1},
    "alpha_pattern": {"up_proj": 3, "^model.layers.0.self_attn.o_proj": 20},
}
PROJECTIONS = r".*(self_attn\.(?!kv_b|indexer)|linear_attn\.|mlp\.(shared_expert\.)?)\w*proj\w*"


def write(base, folder, seed=0, spread=0.1, **options):
    """Gives the adapted model. `base` is a model, or its folder."""
    torch.manual_seed(seed)
    options = {"r": 5, "lora_alpha": 7, "target_modules": PROJECTIONS, **options}
    base = base if isinstance(base, torch.nn.Module) else oracle.load(base)
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options))
    for name, tensor in adapted.named_parameters():
        if "lora_" in name:
            tensor.data.normal_(0, spread)
    adapted.save_pretrained(folder)
    return adapted.eval()


class Adapted(Runner):
    def __init__(
        self, folder, dtype=torch.float32, slots=2, most_kept=None, backend=CpuBackend, **options
    ):
        part = Part(uses=Uses(lora=LoraLimits(slots, 20)))
        super().__init__(folder, backend(), dtype, part=part, **options)
        self.cache = AdapterCache(self.model.build.adapters, most_kept)

    def together(self, folders, chunks):
        self.reset()
        self.cache.point([each and key(each) for each in folders], list(map(len, chunks)))
        return self.step(chunks)

    def under(self, folder):
        return self.together([folder], [TOKENS])[0]


def key(folder):
    return AdapterKey(folder.name, "tuned", str(folder))
