"""Models for the formats' libraries to quantise, and the oracle's record of what they then do."""

import copy
import random

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests import oracle
from tests.models.families import save

BLOCK = 128  # Every input is whole blocks, even on two ranks. Some outputs end in part of one.
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
_LATENT = {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "num_key_value_heads": 8}
_EXPERTS = {"moe_intermediate_size": 256, "n_routed_experts": 8}
_DENSE = {**_SIZES, "head_dim": 32, "tie_word_embeddings": False}
_HYBRID = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "moe_intermediate_size": 256}
_HYBRID |= {"shared_expert_intermediate_size": 256, "num_hidden_layers": 2, "mlp_only_layers": []}
_HYBRID["layer_types"] = ["linear_attention", "full_attention"]
SIZES = {
    "llama": {**_SIZES, "head_dim": 32, "attention_bias": True},
    **dict.fromkeys(("ministral3", "granite", "phi3", "gemma2", "gemma3_text"), _DENSE),
    "minimax_m2": {**_DENSE, "rotary_dim": 16},
    "qwen3_moe": {**_DENSE, "moe_intermediate_size": 256},
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), _DENSE | _HYBRID),
    "gpt_oss": {**_DENSE, "num_hidden_layers": 2},
    "deepseek_v3": {**_SIZES, **_LATENT, **_EXPERTS},
    "glm_moe_dsa": {**_SIZES, **_LATENT, **_EXPERTS},
}
PROMPTS = [random.Random(seed).choices(range(200), k=160) for seed in range(8)]


class _Expert(torch.nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            self.add_module(f"{name}_proj", linear := torch.nn.Linear(*weight.shape[::-1], False))
            linear.weight.data = weight.detach().clone()

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _Experts(torch.nn.ModuleList):
    """Linear layers under their published names, which is what the libraries look for."""

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self):
            tokens, slots = (ids == index).nonzero(as_tuple=True)
            if len(tokens):
                result = expert(x[None, tokens])[0] * weights[tokens, slots, None]
                out.index_add_(0, tokens, result.to(x.dtype))
        return out


def unquantised(folder, family, **sizes):
    """In fp32, with weights that bf16 holds exactly. `folder` gets its config and tokenizer."""
    save(folder, family, spread=0.06, **{"vocab_size": 2003} | SIZES[family] | sizes)
    model = oracle.load(folder).eval()
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    (folder / "model.safetensors").unlink()
    for block in model.model.layers:
        if (fused := getattr(block.mlp, "experts", None)) and family != "gpt_oss":
            block.mlp.experts = _Experts(map(_Expert, fused.gate_up_proj, fused.down_proj))
    return model


class _RoundedInputs(TorchFunctionMode):
    """Collects what matrices are multiplied with, where a library has rounded it."""

    def __init__(self):
        super().__init__()
        self.blocks = [torch.empty(0, BLOCK)]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[0].shape[-1] % BLOCK == 0:
            blocks = args[0].reshape(-1, BLOCK)
            rounded = len(blocks[0].abs().unique()) < 0.75 * BLOCK  # 8 bits repeat themselves
            if rounded and not torch.equal(blocks, self.blocks[-1]):  # as after a gate
                self.blocks.append(blocks.clone())
        return function(*args, **kwargs or {})


def log_probabilities(logits_of):
    return torch.cat([logits_of(prompt).float().log_softmax(-1) for prompt in PROMPTS])


def divergences(wanted, found):
    """Each token's KL divergence."""
    return (wanted.exp() * (wanted - found)).sum(-1)


def record(folder, model):
    """Beside the checkpoint: the fake-quantised model's fp32 run, and its own error in bf16."""
    for block in model.model.layers:
        if expansion := getattr(getattr(block, "self_attn", None), "kv_b_proj", None):
            # On its usual four dimensions, the libraries would take all tokens for one.
            expansion.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(1, 2))
        if shared := getattr(block.mlp, "shared_expert", None):  # and likewise on two
            shared.register_forward_pre_hook(lambda _, inputs: inputs[0][None])
            shared.register_forward_hook(lambda _, inputs, output: output[0])
    inputs = {}

    def logits_of(prompt):
        with _RoundedInputs() as seen:
            logits = oracle.logits(model, prompt)
        inputs[f"inputs.{PROMPTS.index(prompt)}"] = torch.cat(seen.blocks)
        return logits

    wanted = log_probabilities(logits_of)
    narrow = copy.deepcopy(model)
    # As from_pretrained leaves them. Rounded angles would make this an easy bar to clear.
    kept = {name: x for name, x in model.named_buffers() if "inv_freq" in name}
    if not model.config.model_type.startswith("qwen3"):  # whose routers do not widen their input
        kept |= {name: x for name, x in model.state_dict().items() if "mlp.gate." in name}
    narrow.to(torch.bfloat16)
    for name, tensor in kept.items():
        owner, _, field = name.rpartition(".")
        getattr(narrow.get_submodule(owner), field).data = tensor
    own = divergences(wanted, log_probabilities(lambda prompt: oracle.logits(narrow, prompt)))
    save_file({"wanted": wanted, "own": own, **inputs}, folder / "oracle.record")


def recorded(folder):
    found = load_file(folder / "oracle.record")
    return found["wanted"], found["own"]


def recorded_inputs(folder, prompt):
    """Every matrix's rounded inputs, as [blocks, BLOCK]."""
    return load_file(folder / "oracle.record")[f"inputs.{PROMPTS.index(prompt)}"]
