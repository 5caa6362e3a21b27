"""What a job evaluates: our model in this process, or a host's server with the plugin."""

import contextlib
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, Protocol

import torch
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from tqdm import tqdm
from transformers import AutoTokenizer

from atom_plugin.kernels import selection
from atom_plugin.models.config_file import read_fields
from ci.evaluation.catalogue import Entry
from tests.e2e.server import Server
from tests.runner import Runner, Tokens

CLIENTS = 8
CONTEXT = 2048
_ZEROED = "atom_placeholders_zeroed_total"


class JobError(Exception):
    """The job did not test what it is there to test."""


class Subject(Protocol):
    lm: LM

    def decode(self, prompts: Sequence[Tokens], count: int) -> list[tuple[Tokens, list[float]]]:
        """`count` greedy tokens after each prompt, with their logprobs, under load."""


@contextlib.contextmanager
def start(job: str, entry: Entry, host_bin: Path | None = None) -> Iterator[Subject]:
    """Without `host_bin`, the host gets an environment of its own."""
    dtype, method = entry.get("dtype", "bfloat16"), entry.get("quantization")
    if job == "atom":
        yield InProcess(entry["model"], getattr(torch, dtype), method)
        return
    if host_bin is None:
        make = [Path(__file__).parents[1] / "env", job]
        host_bin = Path(subprocess.check_output(make, text=True).strip(), "bin")
    args, env = shlex.split(entry["jobs"][job].get("args", "")), entry["jobs"][job].get("env", {})
    args += ["--quantization", method] if method else []
    if not entry["hardware"]["amd_gpus"]:
        env = {"ATOM_BACKEND": "cpu", **env}
    with Server(
        host=job, bin=host_bin, model=entry["model"], dtype=dtype, args=args, env=env, compiler=True
    ) as server:
        if "atom: active" not in server.log or "host" in map(
            server.active.get, ("backend", "model")
        ):
            raise JobError("the server is not running our model and kernels")
        yield Served(server)
        if entry.get("must_preempt"):
            time.sleep(2)  # The counters follow a moment later.
            # Only an async step that was in flight at a preemption leaves placeholders to zero.
            if not server.metrics()[_ZEROED]:
                raise JobError("no request was preempted")


class Served:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.lm = LocalCompletionsAPI(
            f"{server.url}/v1/completions",
            model=server.options.model,
            tokenizer_backend="huggingface",
            num_concurrent=CLIENTS,
            max_length=CONTEXT,
            max_retries=1,
            timeout=3600,
            add_bos_token=True,  # if the tokenizer does so by itself
        )

    def decode(self, prompts: Sequence[Tokens], count: int) -> list[tuple[Tokens, list[float]]]:
        self._server.generate(prompts[0], 1)  # It leaves the prompts' common start in the cache.
        outputs = self._server.generate_together(
            [{"prompt": p, "max_tokens": count} for p in prompts]
        )
        if not any(output.cached_tokens for output in outputs):
            raise JobError("no request hit the prefix cache")
        return [astuple(output)[:2] for output in outputs]


class InProcess(TemplateLM):
    def __init__(self, model: str, dtype: torch.dtype, method: str | None = None) -> None:
        super().__init__()
        self.lm, self.tokenizer = self, AutoTokenizer.from_pretrained(model)
        fields = (
            read_fields(model) | {"quantization_config": {"quant_method": method}}
            if method
            else None
        )
        self._runner = Runner(model, selection.backend(), dtype, CONTEXT, CLIENTS, fields=fields)

    def decode(self, prompts: Sequence[Tokens], count: int) -> list[tuple[Tokens, list[float]]]:
        greedy = self._runner.greedy
        return [
            each for batch in _batches(prompts) for each in greedy(batch, lambda t: len(t) == count)
        ]

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Tokens:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        runner, scores = self._runner, []
        for batch in _batches(requests):
            runner.reset()
            states = runner.hidden([context + target[:-1] for _, context, target in batch])
            for hidden, (_, _, target) in zip(states, batch, strict=True):
                rows = runner.sampler.log_softmax(runner.model.logits(hidden[-len(target) :]))
                total = float(rows[range(len(target)), target].sum())
                scores.append((total, rows.argmax(-1).tolist() == target))
        return scores

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        settings = requests[0].args[1]  # A task has one set.
        stops = [*settings["until"], self.tokenizer.eos_token]

        def done(tokens: Tokens) -> bool:
            text = self.tokenizer.decode(tokens)
            return len(tokens) == settings.get("max_gen_toks", 256) or any(s in text for s in stops)

        texts = []
        for batch in _batches([self.tok_encode(request.args[0]) for request in requests]):
            for tokens, _ in self._runner.greedy(batch, done):
                text = self.tokenizer.decode(tokens)
                texts.append(min((text.partition(stop)[0] for stop in stops), key=len))
        return texts

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        raise JobError("no task of ours scores whole documents")


def _batches(items: Sequence) -> Iterator[Sequence]:
    for first in tqdm(range(0, len(items), CLIENTS), "Running our model", mininterval=2):
        yield items[first : first + CLIENTS]
