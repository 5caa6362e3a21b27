"""What a report says of the machine. It names no user and no host name."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

from ci.bench.gpu.report import is_secret

ROOT = Path(__file__).parents[3]
_PACKAGES = "atom-plugin vllm sglang torch triton pytorch-triton-rocm amd-aiter aiter transformers"
_PREFIXES = "ATOM VLLM SGLANG AITER TRITON PYTORCH HIP HSA ROCR ROCM NCCL RCCL CUDA OMP"
_DRIVER = Path("/sys/module/amdgpu/version")
# In a process of its own, so that this one holds none of a card's memory, and outlives its faults.
_CARDS = """
import torch
print("ROCm", torch.version.hip or "absent")
for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    arch, units = getattr(card, "gcnArchName", ""), card.multi_processor_count
    print(f"card {card.name}, {arch}, {units} compute units, {card.total_memory / 2**30:.0f} GiB")
"""


def describe():
    lines = [f"{platform.platform()}, Python {platform.python_version()}"]
    if _DRIVER.is_file():
        lines.append(f"amdgpu {_DRIVER.read_text().strip()}")
    lines.append(_output([sys.executable, "-c", _CARDS], "the cards could not be listed"))
    commit = _output(["git", "-C", ROOT, "describe", "--always", "--dirty"], "unknown")
    lines.append(f"commit {commit}")
    for package in _PACKAGES.split():
        lines += [f"{package} {each.version}" for each in _installed(package)]
    for name in sorted(os.environ):
        if name.partition("_")[0] in _PREFIXES.split():
            lines.append(f"{name} is set" if is_secret(name) else f"{name}={os.environ[name]}")
    return "\n".join(lines)


def _installed(package):
    return list(importlib.metadata.distributions(name=package))[:1]


def _output(command, otherwise):
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    except (OSError, subprocess.SubprocessError):
        return otherwise
    return run.stdout.strip()
