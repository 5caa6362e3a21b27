"""What the serving benchmark asks of a server. Each workload scores tokens a second."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    tokens_in: int
    tokens_out: int
    requests_each: int = 1
    # "output" counts the whole time. "prompt" is the prompt's tokens over the time to the first
    # token. "decode" leaves that time out, so its prompt may come from the prefix cache.
    scored: str = "output"
    vocabulary: int = field(default=40_000, repr=False)  # Its prompts' tokens are below this.

    def run(self, server, model, seed):
        """Each client streams one request after another. Equal seeds give equal prompts.

        The clients divide a list of models among them.
        """
        models = model if isinstance(model, list) else [model]

        def client(number):
            tokens = random.Random(f"{self} {seed * (self.scored != 'decode')} {number}")
            for _ in range(self.requests_each):
                prompt = tokens.choices(range(100, self.vocabulary), k=self.tokens_in)
                body = {"model": models[number % len(models)], "prompt": prompt}
                body["max_tokens"] = self.tokens_out
                body |= {"temperature": 0, "ignore_eos": True}
                body |= {"stream": True, "stream_options": {"include_usage": True}}
                with http.stream("POST", "/v1/completions", json=body) as reply:
                    if reply.is_error:
                        sys.exit(
                            f"{server.name} answered {reply.status_code}: {reply.read()[:500]}"
                        )
                    pieces = reply.iter_raw()
                    # llama.cpp sends keep-alive comments during a long prompt.
                    text, first = next(p for p in pieces if b"data: " in p), time.perf_counter()
                    # Parsed only at the end, since the client shares the server's cores.
                    text += b"".join(pieces)
                usage = json.loads(text.split(b"data: ")[-2:][0]).get("usage") or {}
                if usage.get("completion_tokens") != self.tokens_out:
                    sys.exit(f"{server.name} did not give {self.tokens_out} tokens: {text[-500:]}")
            return first

        limits = httpx.Limits(max_connections=None)
        with httpx.Client(
            base_url=server.url, timeout=1200, trust_env=False, limits=limits
        ) as http:
            started = time.perf_counter()
            with ThreadPoolExecutor(self.clients) as pool:
                first, *_ = pool.map(client, range(self.clients))
            ended = time.perf_counter()
        if self.scored == "prompt":
            return self.tokens_in / (first - started)
        if self.scored == "decode":
            return (self.tokens_out - 1) / (ended - first)
        return self.clients * self.requests_each * self.tokens_out / (ended - started)


@dataclass(frozen=True)
class Embedding(Workload):
    """One request for `requests_each` texts. It scores their tokens."""

    def run(self, server, model, seed):
        tokens = random.Random(f"{self} {seed}")
        texts = [
            tokens.choices(range(100, self.vocabulary), k=self.tokens_in)
            for _ in range(self.requests_each)
        ]
        body, started = {"model": model, "input": texts}, time.perf_counter()
        reply = httpx.post(f"{server.url}/v1/embeddings", json=body, timeout=1200, trust_env=False)
        seconds = time.perf_counter() - started
        if reply.is_error or len(reply.json()["data"]) != len(texts):
            sys.exit(f"{server.name} did not embed every text: {reply.text[:500]}")
        return len(texts) * self.tokens_in / seconds


TEXTS = Embedding("64 texts of 256", 1, 256, 0, 64)
ONE = Workload("1 client", 1, 128, 128, 2)
SIXTEEN = Workload("16 clients", 16, 256, 64)
FIRST_TOKEN = Workload("prompt of 2,048", 1, 2048, 1, scored="prompt")
LONG = Workload("decoding at 7,000", 1, 7000, 64, scored="decode")
DECODE = Workload("decoding", 1, 32, 49, scored="decode")
PROMPT = Workload("prompt of 512", 1, 512, 1, scored="prompt")
WARM_UP = Workload("warm-up", 16, 40, 8)
TRIAL = Workload("trial", 16, 16, 2)
