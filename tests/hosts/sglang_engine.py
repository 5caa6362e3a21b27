"""Runs the offline engine on a machine that seems to have AMX and very little memory.

Usage: python -m tests.hosts.sglang_engine OPTIONS REQUESTS RESULTS, the first two in JSON.
The scheduler's process imports this module too, which is how it gets the same machine.
"""

import asyncio
import json
import sys
from pathlib import Path

import fastapi
from sglang.srt.distributed import bootstrap

from atom_plugin import machine
from atom_plugin.hosts.steady_decode import DecodeStep

machine.free_memory = lambda: 2**17
bootstrap._is_cpu_amx_available = True


def sample_and_log(step, sample=DecodeStep.sample):
    tokens = sample(step)
    print(f"a steady step gave {tokens}", file=sys.stderr)
    return tokens


DecodeStep.sample = sample_and_log

if __name__ == "__main__":
    import sglang

    async def attempt(request):
        try:
            return await engine.async_generate(**request)
        except (ValueError, fastapi.HTTPException) as error:
            return str(error)

    async def all_at_once(requests):
        results = await asyncio.gather(*map(attempt, requests.values()))
        return dict(zip(requests, results, strict=True))

    engine = sglang.Engine(skip_tokenizer_init=True, **json.loads(sys.argv[1]))
    try:
        results = engine.loop.run_until_complete(all_at_once(json.loads(sys.argv[2])))
        Path(sys.argv[3]).write_text(json.dumps(results))
    finally:
        engine.shutdown()
