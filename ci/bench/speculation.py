"""Speculative decoding on real prompts: against ourselves without it, and against llama.cpp."""

import functools
import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
import yaml

from atom_plugin.kernels.cpu.backend import CpuBackend
from ci.bench.contenders import CORES, Contender, downloaded, ours
from ci.bench.llama_cpp import PROGRAMS, gguf
from tests.e2e.server import SMOLLM
from tests.runner import Runner

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPTS = yaml.safe_load(Path(__file__).with_name("prompts.yaml").read_text())
DRAFTS, TOKENS, CLIENTS, CROWD_TOKENS, CROWD_ROUNDS = 7, 96, 16, 32, 2
CROWD = f"{CLIENTS} clients"


def with_plugin(name, **speculation):
    flags = ["--no-enable-prefix-caching", "--max-model-len", 512, "--max-num-seqs", CLIENTS]
    if speculation:
        config = {"num_speculative_tokens": DRAFTS, **speculation}
        flags += ["--speculative-config", json.dumps(config)]
    flags += ["--kv-cache-memory-bytes", 2**30, "--served-model-name", TARGET]
    return ours(downloaded(TARGET), *flags, family=name)


def llama_cpp():
    command = [PROGRAMS / "llama-server", "--threads", len(CORES), "--parallel", 1]
    command += ["--ctx-size", 512, "--cache-ram", 0, "--no-cache-prompt"]
    command += [
        "--model",
        lambda: gguf(TARGET, "f16"),
        "--model-draft",
        lambda: gguf(SMOLLM, "f16"),
    ]
    command += ["--spec-type", "draft-simple"]
    return Contender("llama.cpp, draft model", "", command)


def ask(server, prompt, max_tokens):
    body = {"model": TARGET, "messages": [{"role": "user", "content": prompt}]}
    body |= {"max_tokens": max_tokens, "temperature": 0}
    url = f"{server.url}/v1/chat/completions"
    reply = httpx.post(url, json=body, timeout=1200, trust_env=False).raise_for_status().json()
    if "llama.cpp" in server.name and not reply["timings"].get("draft_n"):
        sys.exit(f"{server.name} made no drafts")
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def race(plain, rivals):
    """Tokens and seconds, prompts included, by server and kind of work. They take turns."""
    totals = defaultdict(lambda: [0, 0.0])

    def run(kind, prompts, max_tokens, servers):
        expected = None
        for server in servers:
            started = time.perf_counter()
            with ThreadPoolExecutor(len(prompts)) as pool:
                replies = list(
                    pool.map(functools.partial(ask, server, max_tokens=max_tokens), prompts)
                )
            seconds, tokens = time.perf_counter() - started, sum(n for _, n in replies)
            print(f"{kind}: {server.name} {tokens / seconds:.1f}", file=sys.stderr)
            if server.is_ours and replies != (expected := expected or replies):
                sys.exit(f"{server.name} changed a reply")
            for name in (kind,) if kind == CROWD else (kind, "all"):
                totals[server.name, name][0] += tokens
                totals[server.name, name][1] += seconds

    for server in (plain, *rivals):
        ask(server, "Count from one to twenty.", 24)
    for kind, prompts in PROMPTS.items():
        for prompt in prompts:
            run(kind, [prompt], TOKENS, [plain, *rivals])
    short = [*PROMPTS["chat"], *PROMPTS["code"]]
    crowd = [f"{number}. {short[number % len(short)]}" for number in range(CLIENTS)]
    for turn in range(CROWD_ROUNDS):
        run(CROWD, crowd, CROWD_TOKENS, [plain, rivals[0]][:: -1 if turn % 2 else 1])
    return {key: tokens / seconds for key, (tokens, seconds) in totals.items()}


def report(speeds, servers):
    kinds = [*PROMPTS, "all", CROWD]

    def row(name, cells):
        print("|", " | ".join([name, *cells]), "|")

    row("tokens/s", kinds)
    for server in servers:
        found = (speeds.get((server.name, kind)) for kind in kinds)
        row(server.name, (f"{speed:.1f}" if speed else "" for speed in found))
    plain, speculating, *peers = servers
    for other in (plain, *peers):
        pairs = ((speeds[speculating.name, k], speeds.get((other.name, k))) for k in kinds)
        row(f"{speculating.name} / {other.name}", (f"{a / b:.2f}" if b else "" for a, b in pairs))


def verify_step(widths=(1, 2, 3, 5, 8), rounds=9):
    """The model alone, after 256 tokens."""
    runner = Runner(TARGET, CpuBackend(), torch.bfloat16, context=512, sequences=1)
    torch.set_num_threads(1)
    runner.hidden([list(range(1000, 1256))])
    ratios = defaultdict(list)
    for _ in range(rounds):
        seconds = {}
        for width in widths:
            started = time.perf_counter()
            runner.step([list(range(2000, 2000 + width))])
            seconds[width] = time.perf_counter() - started
            ratios[width].append(seconds[width] / seconds[1])
    medians = (f"{width}: {statistics.median(ratios[width]):.2f}" for width in widths[1:])
    print(f"A step's time by its tokens, where one takes {seconds[1] * 1e3:.0f} ms:", *medians)


def main():
    verify_step()
    draft = with_plugin("draft model", method="draft_model", model=str(downloaded(SMOLLM)))
    ngram = with_plugin("n-gram", method="ngram", prompt_lookup_min=1, prompt_lookup_max=8)
    with with_plugin("no speculation").serving() as plain:  # Memory would not hold all at once.
        with draft.serving(), llama_cpp().serving() as peer:
            report(race(plain, [draft, peer]), [plain, draft, peer])
        with ngram.serving():
            report(race(plain, [ngram]), [plain, ngram])
