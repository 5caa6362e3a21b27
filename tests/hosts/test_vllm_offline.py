"""`vllm.LLM` and `AsyncLLM` with ATOM_PLUGIN=1."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests import oracle
from tests.e2e.server import LOOPBACK, PATIENCE
from tests.models import adapters
from tests.models.families import save

pytestmark = pytest.mark.slow
PROMPT = list(range(3, 73))

_PLAIN = """
from vllm import LLM, SamplingParams
from tests.e2e.server import SMOLLM, commit_of
llm = LLM(SMOLLM, revision=commit_of(SMOLLM))
print(llm.generate("The capital of France is", SamplingParams(temperature=0))[0].outputs[0].text)
"""

_WITH_ADAPTERS = f"""
import json, pathlib, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

folder = pathlib.Path(sys.argv[1])
llm = LLM(str(folder / "base"), dtype="float32", max_model_len=128, enable_lora=True)
greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)

def version(number, name, **options):
    return LoRARequest("one name", number, str(folder / name), **options)

def generate(*versions):
    prompts = [dict(prompt_token_ids={PROMPT})] * len(versions)
    outputs = [each.outputs[0] for each in llm.generate(prompts, greedy, lora_request=versions)]
    return [(o.token_ids, [p[t].logprob for t, p in zip(o.token_ids, o.logprobs)]) for o in outputs]

def refusal(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return str(error)

found = dict(
    in_place=refusal(generate, version(1, "a", load_inplace=True)),
    requested=refusal(generate, None, version(3, "dora")),
    added=refusal(llm.llm_engine.add_lora, version(4, "dora")),
    outputs=generate(None, version(1, "a"), version(2, "b")),
)
(folder / "found.json").write_text(json.dumps(found))
"""

_ASYNC = """
import asyncio, sys
from vllm import AsyncEngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

async def main(folder):
    options = AsyncEngineArgs(f"{folder}/base", max_model_len=128, enable_lora=True)
    engine = AsyncLLM.from_engine_args(options)
    greedy = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
    for number, name in enumerate(["dora", "a"], 1):
        adapter = LoRARequest(name, number, f"{folder}/{name}")
        try:
            async for output in engine.generate("abc", greedy, name, lora_request=adapter):
                print(name, "ended by", output.outputs[0].finish_reason)
        except Exception as error:
            print(name, "refused:", error)
    engine.shutdown()

asyncio.run(main(sys.argv[1]))
"""


def run(script, *args):
    env = os.environ | LOOPBACK | {"ATOM_PLUGIN": "1"}
    command = [sys.executable, "-c", script, *args]
    done = subprocess.run(command, env=env, text=True, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0 and "model=Llama" in done.stderr, done.stderr[-4000:]
    return done.stdout


def test_a_plain_model():
    assert "Paris" in run(_PLAIN)


def test_adapters(tmp_path):
    base = save(tmp_path / "base", "llama")
    models = [oracle.load(base), *(adapters.write(base, tmp_path / n, ord(n)) for n in "ab")]
    adapters.write(base, tmp_path / "dora", use_dora=True)
    run(_WITH_ADAPTERS, tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    for model, (tokens, logprobs) in zip(models, found["outputs"], strict=True):
        oracle.check_greedy(model, PROMPT, tokens, logprobs)
    assert "lora_int_id" in found["in_place"]
    assert "use_dora" in found["requested"] and "use_dora" in found["added"]


def test_adapters_that_only_an_async_request_names(tmp_path):
    base = save(tmp_path / "base", "llama")
    adapters.write(base, tmp_path / "a")
    adapters.write(base, tmp_path / "dora", use_dora=True)
    said = run(_ASYNC, tmp_path)
    assert re.search("dora refused: .*use_dora", said) and "a ended by length" in said
