"""A random checkpoint with Qwen3.5-0.8B's proportions, and its layers against the machine."""

import shutil
import statistics

import torch
import transformers

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.weights.hub import folder_with
from ci.bench import limits
from ci.bench.contenders import ENVS
from ci.bench.roofline import Weighing, seconds
from tests.e2e.server import SMOLLM
from tests.kernels.one_sequence import OneSequence
from tests.runner import Runner

FOLDER = ENVS / "qwen3.5-0.8b-random"
_SIZES = {
    **{"vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584},
    **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"tie_word_embeddings": True, "max_position_embeddings": 8192, "mtp_num_hidden_layers": 0},
}
_CONTEXTS = 700, 7000


def save():
    """With SmolLM2's tokenizer, which llama.cpp knows, and whose ids the prompts keep to."""
    if FOLDER.exists():
        return
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_SIZES)
    config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # So that the tokens which it generates are ones that the tokenizer can spell.
    model.lm_head.weight.data[49_152:] *= 0.01
    model.save_pretrained(partial := FOLDER.with_suffix(".partial"), save_original_format=False)
    for file in folder_with(SMOLLM, ["*.json", "*.txt"]).glob("tokenizer*"):
        shutil.copy(file, partial)
    partial.rename(FOLDER)


def main(rounds):
    save()
    torch.set_num_threads(1)
    backend = Weighing()
    runner = Runner(FOLDER, backend, torch.bfloat16, context=512, sequences=1)
    state = next(iter(runner.model.recurrent_state.values()))
    runner.hidden([list(range(128))])
    shares = []
    with limits.meter() as meter:
        for _ in range(rounds):
            bandwidth = meter().bandwidth
            step = seconds(lambda: runner.step([[5]]), 15)
            shares.append(backend.packed_bytes / step / 1e9 / bandwidth)
    print(f"A decode step reads its weights at {statistics.median(shares):.0%} of the bandwidth.\n")
    print("| one delta net's kernel, at a context of | us a decode | us a prompt's token | KiB |")
    print("|---|---|---|---|")
    timed = [_times_at(context, state) for _ in range(rounds) for context in _CONTEXTS]
    for nth, context in enumerate(_CONTEXTS):
        decode, prompt = map(statistics.median, zip(*timed[nth :: len(_CONTEXTS)], strict=True))
        print(f"| {context} | {decode:.1f} | {prompt:.1f} | {state.spec.slot_size * 4 >> 10} |")


def _times_at(context, state):
    sequence, x = OneSequence(CpuBackend(), state.spec), torch.randn(350, state.spec.input_size)
    for cached in range(0, context, len(x)):
        prompt = seconds(sequence.prepared(x, cached), 1) / len(x)
    decodes = [seconds(sequence.prepared(x[:1], context + i), 1) for i in range(50)]
    return statistics.median(decodes) * 1e6, prompt * 1e6
