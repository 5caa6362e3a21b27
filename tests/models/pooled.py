"""Small random models for embeddings and for classes, and transformers' results of them."""

import json

import torch
import transformers

from tests.models.families import edit_config, randomise, save_tokenizer, small_config


def save_pooled(folder, family, labels=None):
    """With no head and no prefix, or with a head that scores that many labels."""
    torch.manual_seed(0)
    config = small_config(family, vocab_size=2003, pad_token_id=0, tie_word_embeddings=False)
    auto = transformers.AutoModel
    if labels:
        auto, config.num_labels = transformers.AutoModelForSequenceClassification, labels
    randomise(model := auto.from_config(config, attn_implementation="eager").eval())
    model.save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)
    return model


def as_sentence_transformer(folder, mode, architecture):
    """As Qwen3-Embedding is published, which names the class that generates."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{each}": each == mode for each in ("lasttoken", "mean_tokens")}
    pooling = {"word_embedding_dimension": 72, **modes}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    edit_config(folder, architectures=[architecture])


@torch.no_grad()
def states(model, tokens):
    return model.base_model(torch.tensor([tokens])).last_hidden_state[0]


@torch.no_grad()
def scores(model, tokens):
    return model(torch.tensor([tokens])).logits[0]
