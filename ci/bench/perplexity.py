"""Perplexity on Python's manual: of each format at load, and of INT8 against llama.cpp's Q8_0."""

import math
import pydoc_data.topics
import re
import subprocess
import tempfile

import torch
from transformers import AutoTokenizer

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from ci.bench.contenders import ENVS, gguf
from tests.runner import Runner

CHUNKS, LENGTH = 12, 512
INT8 = {"quant_method": "atom_int8"}


def ours(model, tokens, **changes):
    """As llama-perplexity does, it scores the second half of each chunk."""
    fields = read_fields(model) | changes
    runner, losses = Runner(model, CpuBackend(), torch.bfloat16, LENGTH, 1, fields=fields), []
    for chunk in torch.tensor(tokens[: CHUNKS * LENGTH]).split(LENGTH):
        runner.reset()
        (hidden,) = runner.hidden([chunk.tolist()])
        logits = runner.model.logits(hidden[LENGTH // 2 : -1])
        losses.append(float(torch.nn.functional.cross_entropy(logits, chunk[LENGTH // 2 + 1 :])))
    return math.exp(sum(losses) / CHUNKS)


def llama_cpp(model, text, dtype):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text), file.flush()
        command = [ENVS / "llama.cpp/build/bin/llama-perplexity", "--model", gguf(model, dtype)]
        command += ["--file", file.name, "--no-escape", "--ctx-size", LENGTH, "--chunks", CHUNKS]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)[1])


def manual():
    """Only its words, which any two tokenizers are sure to cut alike."""
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(pydoc_data.topics.topics.values()))
    return " ".join(words)[:60_000]


def main(model):
    text = manual()
    tokens = AutoTokenizer.from_pretrained(model).encode(text)
    int8, bf16 = ours(model, tokens, quantization_config=INT8), ours(model, tokens)
    print(f"Perplexity: ours {int8:.3f} in INT8 and {bf16:.3f} in bf16;", end=" ")
    print(f"llama.cpp {llama_cpp(model, text, 'q8_0'):.3f} in Q8_0.")


def at_load(model):
    """Each format that we quantise to."""
    tokens = AutoTokenizer.from_pretrained(model).encode(manual())
    cases = {"bf16": {}, "atom_int8": {"quantization_config": INT8}}
    for name in ("ptpc_fp8", "per_block_fp8", "mxfp8", "mxfp4"):
        cases[name] = {"online_quant_config": {"global_quant_config": name}}
    for name, fields in cases.items():
        print(f"Perplexity in {name}: {ours(model, tokens, **fields):.2f}", flush=True)
