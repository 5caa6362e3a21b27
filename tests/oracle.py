"""transformers, which defines the right answer for a whole model."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:",
    "In 1969, after a flight of four days, two astronauts landed on the Moon. They stayed for less"
    " than a day, gathered twenty kilograms of rock and soil, and set up a mirror that is used"
    " to measure the distance from the Earth. The third member of the crew, meanwhile,",
)


def load(model, dtype=torch.float32, auto_class=AutoModelForCausalLM, **options):
    options |= {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    oracle = auto_class.from_pretrained(model, **options)
    # transformers fixes the latent norms' epsilon at 1e-6. Every serving engine takes the config's.
    for name, module in oracle.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = oracle.config.get_text_config().rms_norm_eps
    return oracle


@functools.cache
def prompts(model):
    return AutoTokenizer.from_pretrained(model)(list(TEXTS))["input_ids"]


@torch.no_grad()
def logits(oracle, tokens):
    return oracle(torch.tensor([tokens], device=oracle.device)).logits[0].float().cpu()


def check_greedy(oracle, prompt, tokens, logprobs):
    """Each token is the oracle's choice after all those before it, with the oracle's logprob."""
    wanted = logits(oracle, prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert tokens == wanted.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), wanted.values, atol=1e-3, rtol=0)
