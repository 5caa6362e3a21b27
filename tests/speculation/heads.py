"""Draft heads built of transformers' own layers: oracles that can also be trained and saved."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama

from tests.models.families import HYBRIDS, SMALL, edit_config, save, small_config

LAYERS = 6  # so that EAGLE-3's three taps are 2, 3 and 3: two of them alike, as in any small model
_PLAIN = {"experts_implementation": "eager"}  # The default needs sizes that are round.
_BLOCK = SMALL | {"num_hidden_layers": 1, "rms_norm_eps": 1e-5}


def save_target(folder, family, **fields):
    save(folder, family, **({} if family in HYBRIDS else {"num_hidden_layers": LAYERS}) | fields)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **_PLAIN).requires_grad_(False)


def _norm(width, eps):
    return modeling_llama.LlamaRMSNorm(width, eps)


class Head(nn.Module):
    """`forward(tokens, states)` gives logits over the target's ids, and the states to feed back."""

    def __init__(self, target):
        super().__init__()
        self.shared = [target]  # in a list, so that it is not saved or trained

    @property
    def target(self):
        return self.shared[0]

    def randomise(self):
        torch.manual_seed(1)
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_("norm" in name, 0.15)
        return self.eval()

    def states(self, tokens):
        return self.target.model(tokens).last_hidden_state

    def chain(self, tokens, depth):
        """The logits of each greedy draft after `tokens`, whose last the target has not run."""
        tokens = torch.tensor([tokens])
        following, states, found = tokens[:, 1:], self.states(tokens[:, :-1]), []
        for _ in range(depth):
            logits, fed_back = self(following, states)
            found.append(logits[0, -1])
            following = torch.cat([following, logits[:, -1:].argmax(-1)], dim=1)
            states = torch.cat([states, fed_back[:, -1:]], dim=1)
        return torch.stack(found).detach()

    def learn(self, sequences, first, steps=120):
        """To predict each of `sequences` from position `first` on."""
        tokens = torch.tensor(sequences)
        optimiser = torch.optim.Adam(self.parameters(), lr=0.01)
        with torch.no_grad():
            raw = self.target(tokens[:, :-2], output_hidden_states=True)
        for _ in range(steps):
            logits, _ = self(tokens[:, 1:-1], self.states_of(raw))
            loss = nn.functional.cross_entropy(
                logits[:, first - 2 :].clamp(min=-30).mT, tokens[:, first:]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return self

    def states_of(self, output):
        return output.hidden_states[-1]


class Mtp(Head):
    def __init__(self, target):
        super().__init__(target)
        size, eps = target.config.hidden_size, target.config.rms_norm_eps
        one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        config = small_config(target.config.model_type, **one_layer)
        self.block = transformers.AutoModelForCausalLM.from_config(config, **_PLAIN)
        self.enorm, self.hnorm = _norm(size, eps), _norm(size, eps)
        self.eh_proj = nn.Linear(2 * size, size, bias=False)

    def forward(self, tokens, states):
        embedded = self.target.model.embed_tokens(tokens)
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=-1))
        normed = self.block.model(inputs_embeds=joined, use_cache=False).last_hidden_state
        return self.target.lm_head(normed), normed

    def save(self, folder):
        """Into the target's own checkpoint, as DeepSeek and GLM publish it."""
        self.block.save_pretrained(folder / "block", save_original_format=True)
        block = load_file(folder / "block/model.safetensors")
        name = f"model.layers.{self.target.config.num_hidden_layers}"
        tensors = load_file(folder / "model.safetensors")
        own = {
            **{k.removeprefix("model.layers.0."): v for k, v in block.items() if "layers.0" in k},
            **{k: v for k, v in self.state_dict().items() if not k.startswith("block.")},
            "shared_head.norm.weight": block["model.norm.weight"],
            "shared_head.head.weight": tensors["lm_head.weight"].clone(),
            "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        }
        tensors |= {f"{name}.{key}": value for key, value in own.items()}
        save_file(tensors, folder / "model.safetensors")
        return edit_config(folder, num_nextn_predict_layers=1)


class QwenMtp(Mtp):
    def __init__(self, target):
        Head.__init__(self, target)
        size, one_layer = target.config.hidden_size, {"num_hidden_layers": 1, "mlp_only_layers": []}
        config = small_config(target.config.model_type, layer_types=["full_attention"], **one_layer)
        self.block = transformers.AutoModelForCausalLM.from_config(config, **_PLAIN)
        norm = type(target.model.norm)
        self.enorm, self.hnorm = (norm(size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)

    def save(self, folder):
        self.block.save_pretrained(folder / "block", save_original_format=True)
        block = load_file(folder / "block/model.safetensors")
        own = {
            k.removeprefix("model.").removeprefix("language_model."): v for k, v in block.items()
        }
        own = {k: v for k, v in own.items() if k.startswith(("layers.", "norm."))}
        parts = {"fc": self.eh_proj, "pre_fc_norm_embedding": self.enorm}
        parts["pre_fc_norm_hidden"] = self.hnorm
        own |= {f"{name}.weight": part.weight.data for name, part in parts.items()}
        tensors = load_file(folder / "model.safetensors") | {f"mtp.{k}": v for k, v in own.items()}
        save_file(tensors, folder / "model.safetensors")
        is_next = self.target.config.model_type == "qwen3_next"  # whose config does not mention it
        return folder if is_next else edit_config(folder, mtp_num_hidden_layers=1)


class Eagle(Head):
    def __init__(self, target):
        super().__init__(target)
        self.config = transformers.LlamaConfig(**_BLOCK, attn_implementation="sdpa")
        size = self.config.hidden_size
        self.layer = modeling_llama.LlamaDecoderLayer(self.config, 0)
        self.rotary = modeling_llama.LlamaRotaryEmbedding(self.config)
        self.layer.input_layernorm = nn.Identity()
        self.fc = nn.Linear(2 * size, size)

    def forward(self, tokens, states):
        x = self.fc(torch.cat([self.target.model.embed_tokens(tokens), states], dim=-1))
        x = self.layer(x, position_embeddings=self.angles(x))
        return self.target.lm_head(x), x

    def angles(self, x):
        return self.rotary(x, torch.arange(x.shape[1])[None])

    def tensors(self, block_name):
        own = self.state_dict().items()
        return {name.replace("layer.", f"{block_name}.", 1): value for name, value in own}

    def save(self, folder):
        """As its authors do: a pickle, with a copy of the embedding, and no rope_theta."""
        folder.mkdir(exist_ok=True)
        tensors = self.tensors("layers.0")
        tensors["embed_tokens.weight"] = self.target.model.embed_tokens.weight.data
        torch.save(tensors, folder / "pytorch_model.bin")
        return _with_config(
            folder, architectures=["LlamaForCausalLM"], model_type="llama", **_BLOCK
        )


class Eagle3(Eagle):
    def __init__(self, target, taps=(2, 3, 3), norm_before_residual=False, own_size=150):
        super().__init__(target)
        size, eps, attention = self.config.hidden_size, 1e-5, self.layer.self_attn
        self.taps, self.norm_before_residual = taps, norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                attention, name, nn.Linear(2 * size, getattr(attention, name).out_features, False)
            )
        self.layer.input_layernorm, self.layer.hidden_norm = _norm(size, eps), _norm(size, eps)
        self.fc, self.norm = nn.Linear(len(taps) * size, size, bias=False), _norm(size, eps)
        self.lm_head = nn.Linear(size, own_size, bias=False)
        order = torch.randperm(SMALL["vocab_size"], generator=torch.Generator().manual_seed(0))
        self.ids = order[:own_size].sort().values
        self.register_buffer("d2t", self.ids - torch.arange(own_size))
        self.register_buffer("t2d", torch.isin(torch.arange(SMALL["vocab_size"]), self.ids))

    def states(self, tokens):
        return self.states_of(self.target(tokens, output_hidden_states=True))

    def states_of(self, output):
        return self.fc(torch.cat([output.hidden_states[layer] for layer in self.taps], dim=-1))

    def forward(self, tokens, states):
        layer, normed = self.layer, self.layer.hidden_norm(states)
        embedded = layer.input_layernorm(self.target.model.embed_tokens(tokens))
        attended, _ = layer.self_attn(torch.cat([embedded, normed], -1), self.angles(states), None)
        x = attended + (normed if self.norm_before_residual else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = x.new_full((*tokens.shape, SMALL["vocab_size"]), -torch.inf)
        return logits.index_copy(-1, self.ids, self.lm_head(self.norm(x))), x

    def save(self, folder, **fields):
        """As its authors and SpecForge do: with no embedding."""
        folder.mkdir(exist_ok=True)
        save_file(self.tensors("midlayer"), folder / "model.safetensors")
        fields |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", **_BLOCK}
        return _with_config(folder, draft_vocab_size=len(self.ids), **fields)

    def save_as_speculators(self, folder):
        folder.mkdir(exist_ok=True)
        tensors = self.tensors("layers.0")
        tensors["embed_tokens.weight"] = self.target.model.embed_tokens.weight.data
        save_file(tensors, folder / "model.safetensors")
        verifier = {"name_or_path": self.target.name_or_path, "architectures": []}
        proposals = [{"proposal_type": "greedy", "speculative_tokens": 3}]
        return _with_config(
            folder,
            architectures=["Eagle3Speculator"],
            speculators_model_type="eagle3",
            speculators_config={"verifier": verifier, "proposal_methods": proposals},
            transformer_layer_config={"model_type": "llama", **_BLOCK},
            draft_vocab_size=len(self.ids),
            target_hidden_size=None,
            norm_before_residual=self.norm_before_residual,
            eagle_aux_hidden_state_layer_ids=list(self.taps),
        )


def _with_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
