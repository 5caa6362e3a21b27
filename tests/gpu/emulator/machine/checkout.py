"""What we use of tinygrad. Its emulator is in no release, so it comes from a checkout."""

import importlib
import os
import sys
from pathlib import Path

COMMIT = "a9069c177a"
ROOT = Path(os.environ["TINYGRAD_CHECKOUT"])
EMULATOR = ROOT / "test/mockgpu/amd"
if not (EMULATOR / "emu.py").exists():
    raise FileNotFoundError(f"TINYGRAD_CHECKOUT={ROOT} is not a checkout of tinygrad {COMMIT}")

sys.path.insert(0, str(ROOT))  # ahead of Python's own package named `test`
emu = importlib.import_module("test.mockgpu.amd.emu")
encodings = importlib.import_module("tinygrad.renderer.amd")
elf = importlib.import_module("tinygrad.runtime.support.elf")
sys.path.remove(str(ROOT))
