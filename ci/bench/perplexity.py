"""Perplexity on Python's manual: of each format at load, and against llama.cpp's formats."""

import math
import pydoc_data.topics
import re
import subprocess
import tempfile

import torch
from transformers import AutoTokenizer

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.models.config_file import read_fields
from ci.bench.contenders import CORES
from ci.bench.formats import BF16, EIGHT_BIT_INPUTS, FORMATS, fields_in
from ci.bench.llama_cpp import PROGRAMS, gguf
from tests.runner import Runner

CHUNKS, LENGTH = 12, 512
# By each of our formats, llama.cpp's of the same width.
_PEERS = {"atom_int8": "q8_0", "atom_w8a8": "q8_0", "atom_int4": "q4_0", "atom_w4a8": "q4_0"}


def ours(model, tokens, fields):
    """As llama-perplexity does, it scores the second half of each chunk."""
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
        command = [PROGRAMS / "llama-perplexity", "--model", gguf(model, dtype)]
        command += ["--threads", len(CORES)]
        command += ["--file", file.name, "--no-escape", "--ctx-size", LENGTH, "--chunks", CHUNKS]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)[1])


def manual():
    """Only its words, which any two tokenizers are sure to cut alike."""
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(pydoc_data.topics.topics.values()))
    return " ".join(words)[:60_000]


def main(models, wanted):
    text = manual()
    print(
        "| model | format | perplexity | against bf16 | against its twin without rounded", end=" "
    )
    print(f"inputs | against llama.cpp |\n{'|---' * 6}|")
    for model in models:
        tokens, found = AutoTokenizer.from_pretrained(model).encode(text), {}
        # A format comes after those that it is compared with, so rows can be printed as they come.
        for name in (BF16, "q8_0", "q4_0", *_PEERS):
            if not wanted(f"{model} {name}"):
                continue
            if name in FORMATS:
                found[name] = ours(model, tokens, fields_in(model, name))
            else:
                found[name] = llama_cpp(model, text, name)
            others = BF16, EIGHT_BIT_INPUTS.get(name), _PEERS.get(name)
            changes = (
                f"{found[name] / found[other] - 1:+.2%}" if other in found and other != name else ""
                for other in others
            )
            print(
                f"| {model.split('/')[-1]} | {name} | {found[name]:.3f} | {' | '.join(changes)} |"
            )


def at_load(model):
    """Each format that we quantise to."""
    tokens = AutoTokenizer.from_pretrained(model).encode(manual())
    cases = {name: fields_in(model, name) for name in FORMATS}
    for name in ("ptpc_fp8", "per_block_fp8", "mxfp8", "mxfp4"):
        cases[name] = read_fields(model) | {"online_quant_config": {"global_quant_config": name}}
    for name, fields in cases.items():
        print(f"Perplexity in {name}: {ours(model, tokens, fields):.2f}", flush=True)
