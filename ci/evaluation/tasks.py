"""The tasks, scored for a subject and for transformers on the same rows."""

import functools
import json
import pydoc_data.topics
from pathlib import Path

import lm_eval
import torch
import yaml
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

from ci.evaluation.subjects import CLIENTS, CONTEXT, JobError, Subject
from tests import oracle
from tests.runner import Tokens

Scores = dict[str, float]

DECODED = 64
_SHARED_START = 40  # tokens that every decode prompt begins with, for the prefix cache
# lm-eval's name for each task, and its files in a data folder, by split.
_HARNESS = {
    "lambada": ("lambada_openai", {"test": "lambada_test*.jsonl"}),
    "gsm8k": ("gsm8k", {"test": "gsm8k_test*.jsonl", "train": "gsm8k_train*.jsonl"}),
}
_FIELDS = {"lambada": ("text",), "gsm8k": ("question", "answer")}


def data_files(task: str, folder: Path) -> dict[str, str]:
    """A task's files, checked before anything slow starts."""
    files = {}
    for split, pattern in _HARNESS[task][1].items() if task in _HARNESS else ():
        found = sorted(folder.glob(pattern))
        if len(found) != 1:
            raise JobError(f"{folder} must have one {pattern}, and has {len(found)}")
        lines = [
            each for each in enumerate(found[0].read_bytes().splitlines(), 1) if each[1].strip()
        ]
        if not lines:
            raise JobError(f"{found[0]} is empty")
        for number, line in lines:
            try:
                row = json.loads(line)
                sound = all(isinstance(row[field], str) for field in _FIELDS[task])
            except (ValueError, KeyError, TypeError):
                sound = False
            if not sound:
                raise JobError(f"{found[0]}:{number}: not a JSON object with {_FIELDS[task]}")
        files[split] = str(found[0])
    return files


class Tasks:
    """For one model. It keeps transformers' scores, which are the same for every job."""

    def __init__(self, model: str, data_dir: Path | None, on_gpu: bool = False) -> None:
        self._model, self._data_dir, self._on_gpu = model, data_dir, on_gpu
        self.transformers_scores = functools.cache(self._transformers_scores)

    def harness_scores(self, task: str, lm: LM, rows: int) -> Scores:
        name, _ = _HARNESS[task]
        definition = Path(lm_eval.__file__).with_name("tasks") / task / f"{name}.yaml"
        spec = yaml.safe_load(definition.read_text())
        if self._data_dir:
            files = {"data_files": data_files(task, self._data_dir)}
            spec |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
        # Indexing all of lm-eval's tasks would take longer than running ours.
        manager = TaskManager(include_defaults=False)
        report = lm_eval.simple_evaluate(
            lm, tasks=[spec], limit=rows, task_manager=manager, bootstrap_iters=0, log_samples=False
        )
        if (found := report["n-samples"][name]["effective"]) != rows:
            raise JobError(f"{task} has only {found} of the {rows} rows asked for")
        # A key is "metric,filter". GSM8K has two filters, and we take the strict one.
        keys = (key.partition(",") for key in report["results"][name])
        return {
            metric: report["results"][name][f"{metric},{kind}"]
            for metric, _, kind in keys
            if kind in ("none", "strict-match")
        }

    def _transformers_scores(self, task: str, rows: int) -> Scores:
        model = self._oracle(torch.bfloat16 if self._on_gpu else torch.float32)
        lm = HFLM(model, tokenizer=self._model, batch_size=CLIENTS, max_length=CONTEXT)
        return self.harness_scores(task, lm, rows)

    def decode(self, subject: Subject, rows: int) -> tuple[Scores, Scores]:
        """How far the subject's logprobs are from fp32 transformers', and how far bf16's are."""
        prompts = self._decode_prompts(rows)
        outputs = subject.decode(prompts, DECODED)
        if any(len(part) != DECODED for output in outputs for part in output):
            raise JobError(f"an answer does not have {DECODED} tokens")

        def teacher_forced(dtype: torch.dtype) -> torch.Tensor:
            """For each token: its logprob, and the best one."""
            model, pairs = self._oracle(dtype), []
            for prompt, (tokens, _) in zip(prompts, outputs, strict=True):
                table = oracle.logits(model, prompt + tokens[:-1])[-DECODED:].log_softmax(-1)
                pairs.append(torch.stack([table[range(DECODED), tokens], table.amax(-1)], dim=1))
            return torch.cat(pairs)

        # A greedy token's logprob must be both, so a wrong token with a plausible logprob fails.
        ours = torch.tensor([logprobs for _, logprobs in outputs]).view(-1, 1)
        wanted, rounded = teacher_forced(torch.float32), teacher_forced(torch.bfloat16)
        errors = ((each - wanted).abs().amax(-1) for each in (ours, rounded))
        found, allowed = (
            {"mean_error": float(e.mean()), "worst_error": float(e.max())} for e in errors
        )
        return found, allowed

    def _decode_prompts(self, rows: int) -> list[Tokens]:
        """Passages of 48 to 159 tokens from Python's own manual, so that no data set is needed."""
        text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
        encode = AutoTokenizer.from_pretrained(self._model).encode
        start = encode(text[:1000])[:_SHARED_START]
        passages = (text[len(text) * (row + 1) // (rows + 2) :][:1000] for row in range(rows))
        return [
            start + encode(passage, add_special_tokens=False)[: 8 + 37 * row % 112]
            for row, passage in enumerate(passages)
        ]

    def _oracle(self, dtype: torch.dtype) -> torch.nn.Module:
        return oracle.load(self._model, dtype, device_map="auto" if self._on_gpu else None)
