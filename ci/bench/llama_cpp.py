"""The servers of llama.cpp and of its fork ik_llama.cpp, and the files that both read."""

import itertools
import subprocess
import sys
from pathlib import Path

from ci.bench import hybrid
from ci.bench.contenders import CORES, ENVS, LONGEST, Contender, downloaded

HOME = ENVS / "llama.cpp"
PROGRAMS = HOME / "build/bin"
# Slots, and each one's context. They divide one cache, so long prompts get a single slot.
MANY_SLOTS, ONE_LONG_SLOT = (16, 512), (1, LONGEST)


def gguf(model, dtype):
    weights = HOME / f"{Path(model).name}.{dtype}.gguf"
    if not weights.exists():
        partial = weights.with_suffix(".partial")
        if dtype == "q4_0":  # which the converter does not write
            command = [PROGRAMS / "llama-quantize", gguf(model, "f16"), partial, dtype]
        else:
            command = [ENVS / "vllm-cpu/bin/python", HOME / "source/convert_hf_to_gguf.py"]
            command += [
                model if Path(model).is_dir() else downloaded(model),
                "--outtype",
                dtype,
                "--outfile",
                partial,
            ]
            if model == str(hybrid.FOLDER):  # The converter expects Qwen3.5 to have an MTP layer.
                command.append("--no-mtp")
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            sys.exit(f"{model} could not be converted for llama.cpp:\n{run.stderr[-4000:]}")
        partial.rename(weights)
    return weights


def servers(model, dtype, layouts, ik_server):
    """Each with flash attention and without. ik_llama.cpp takes part if its program is given."""
    programs = {"llama.cpp": [PROGRAMS / "llama-server"]}
    if ik_server:  # It repacks the weights as it loads them, and leaves no llama.log behind.
        programs["ik_llama.cpp"] = [ik_server, "-rtr", "--log-disable"]
    for family, (slots, context), flash in itertools.product(programs, layouts, ("on", "off")):
        command = [*programs[family], "--threads", len(CORES)]
        # Its cache of earlier prompts only costs time here. A slot still keeps its last one.
        command += ["--parallel", slots, "--ctx-size", slots * context, "--cache-ram", 0]
        command += ["--flash-attn", flash, "--model", lambda: gguf(model, dtype)]
        variant = f"{dtype}, {slots} slots, flash {flash}"
        yield Contender(family, variant, command, slots=slots, context=context)
