"""Who races whom over HTTP, on which model and in what."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ci.bench import hybrid, llama_cpp
from ci.bench.contenders import (
    HAS_BF16,
    SGLANG,
    US,
    US_ON_SGLANG,
    USES_ZENTORCH,
    Contender,
    ours,
    pace,
    vllm_cpu,
)
from ci.bench.llama_cpp import MANY_SLOTS, ONE_LONG_SLOT
from ci.bench.workloads import DECODE, FIRST_TOKEN, LONG, ONE, PROMPT, SIXTEEN
from tests.e2e.server import SMOLLM

MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
IN_BF16, ONE_RANK = "ours in bf16", "one rank"
_SHORT_CONTEXT = 1024


@dataclass(frozen=True)
class Comparison:
    title: str
    model: str
    entrants: Callable  # takes the model, whether to be lean, and ik_llama.cpp's server or None
    workloads: tuple
    rounds: int = 3
    baseline: str = US  # the family of ours that our others are compared with
    shows_limit: bool = False

    def workloads_for(self, lean):
        return [each for each in self.workloads if not (lean and each in (FIRST_TOKEN, LONG))]


def _unquantised_peers(model, lean, ik_server):
    """The largest come first, while there is memory for a leader and its challenger."""
    # With BF16 instructions, fp32 has half the peak and twice the bytes.
    dtypes = ["bfloat16"] if HAS_BF16 else ["float32", "float16", "bfloat16"]
    builds = ["vllm-cpu", "zentorch"][: 1 + USES_ZENTORCH]
    eager = {
        (build, dtype): vllm_cpu(model, build, dtype, "--enforce-eager")
        for build, dtype in itertools.product(builds, dtypes[:1] if lean else dtypes)
    }
    yield from eager.values()
    if not lean:
        for (build, dtype), same in eager.items():  # Compiling takes minutes.
            yield replace(vllm_cpu(model, build, dtype), worth_it_if=None if HAS_BF16 else same)
    if HAS_BF16:
        if not lean:
            yield pace(model, "--enforce-eager")
        yield pace(model)  # Only compiled does it fuse the MLP.
    layouts = [MANY_SLOTS] if lean else [MANY_SLOTS, ONE_LONG_SLOT]
    for dtype in ("f16", "bf16")[: 1 + HAS_BF16]:  # without them, it converts bf16 slowly
        yield from llama_cpp.servers(model, dtype, layouts, ik_server)


def _dense(model, lean, ik_server):
    yield from _unquantised_peers(model, lean, ik_server)
    yield ours(model)
    if not lean:
        command = [SGLANG / "python", "-m", "sglang.launch_server", "--model-path", model]
        yield Contender(US_ON_SGLANG, "", [*command, "--plugin", "atom"])


def _mixture(model, lean, ik_server):
    """Memory would not hold the leaders of four peers, so each pair that is akin shares them."""
    akin = {"pace": "vllm-cpu", "ik_llama.cpp": "llama.cpp"}
    for each in _unquantised_peers(model, lean, ik_server):
        yield replace(each, races_with=akin.get(each.family))
    yield ours(model)


def _int8(model, lean, ik_server):
    layouts = [MANY_SLOTS] if lean else [MANY_SLOTS, ONE_LONG_SLOT]
    yield from llama_cpp.servers(model, "q8_0", layouts, ik_server)
    yield ours(model, family=IN_BF16)
    yield ours(model, "--quantization", "atom_int8")


def _for_one_client(model, family, *flags):
    """With little KV, so that several large servers fit in memory together."""
    bounds = "--max-model-len", _SHORT_CONTEXT, "--kv-cache-memory-bytes", 256 << 20
    return replace(ours(model, *bounds, *flags, family=family), slots=1, context=_SHORT_CONTEXT)


def _of_one_width(gguf_dtype, formats, model, lean, ik_server):
    yield from llama_cpp.servers(model, gguf_dtype, [(1, _SHORT_CONTEXT)], ik_server)
    yield _for_one_client(model, IN_BF16)
    for name in formats:
        yield _for_one_client(model, name, "--quantization", name)


def _hybrid(model, lean, ik_server):
    hybrid.save()
    dtype = "bf16" if HAS_BF16 else "f16"
    yield from llama_cpp.servers(model, dtype, [MANY_SLOTS, ONE_LONG_SLOT], ik_server)
    yield ours(model, "--kv-cache-memory-bytes", 2 << 30)


def _ranks(model, lean, ik_server):
    yield _for_one_client(model, ONE_RANK)
    yield _for_one_client(model, "two ranks", "--tensor-parallel-size", 2)


def _scale_out(model, lean, ik_server):
    divisions = {
        ONE_RANK: (),
        "two replicas": ("--data-parallel-size", 2),
        "two expert ranks": ("--tensor-parallel-size", 2, "--enable-expert-parallel"),
    }
    for name, flags in divisions.items():
        bounds = "--max-model-len", _SHORT_CONTEXT, "--kv-cache-memory-bytes", 512 << 20
        yield ours(model, *bounds, *flags, family=name)


COMPARISONS = {
    "dense": Comparison(
        "SmolLM2-135M",
        SMOLLM,
        _dense,
        (ONE, SIXTEEN, FIRST_TOKEN, LONG),
        rounds=5,
        shows_limit=True,
    ),
    "moe": Comparison("Granite MoE", GRANITE, _mixture, (ONE, SIXTEEN)),
    "hybrid": Comparison("Qwen3.5-0.8B", str(hybrid.FOLDER), _hybrid, (ONE, SIXTEEN, FIRST_TOKEN)),
    "int8": Comparison("SmolLM2-360M, INT8", MEDIUM, _int8, (ONE, SIXTEEN), baseline=IN_BF16),
    "8bit": Comparison(
        "SmolLM2-1.7B, 8 bits",
        LARGE,
        partial(_of_one_width, "q8_0", ("atom_int8", "atom_w8a8")),
        (DECODE, PROMPT),
        baseline=IN_BF16,
    ),
    "4bit": Comparison(
        "SmolLM2-1.7B, 4 bits",
        LARGE,
        partial(_of_one_width, "q4_0", ("atom_int4", "atom_w4a8")),
        (DECODE, PROMPT),
        baseline=IN_BF16,
    ),
    # The smaller models' heads do not divide by two.
    "ranks": Comparison("SmolLM2-1.7B", LARGE, _ranks, (DECODE, PROMPT), baseline=ONE_RANK),
    "scale-out": Comparison("Granite MoE", GRANITE, _scale_out, (SIXTEEN,), baseline=ONE_RANK),
}
