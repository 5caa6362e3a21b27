"""LoRA adapters that PEFT writes, and PEFT's own model as their oracle."""

import peft
import torch

from tests import oracle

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
