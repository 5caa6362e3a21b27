"""A pytest plugin under which `aiter_bypass` imports AITER_CHECKOUT, and not PyPI's wheel.

It needs a process of its own, since AITER can be imported only once.
"""

import importlib.metadata
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

CHECKOUT = Path(os.environ["AITER_CHECKOUT"]).resolve()
_FLASH = "aiter.ops.triton._triton_kernels.flash_attn_triton_amd"


def pytest_configure():
    sys.dont_write_bytecode = True  # into somebody's checkout
    sys.path.insert(0, str(CHECKOUT))
    # A checkout has no metadata, so the wheel's would be found.
    installed = importlib.metadata.version
    importlib.metadata.version = lambda name: "0.1.20" if name == "amd-aiter" else installed(name)
    # Its modules ask Triton for the device as they load.
    target = GPUTarget("hip", "gfx942", 64)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    # `unified_attention` needs only this package's `utils`. Its __init__ would ask torch for a GPU.
    sys.modules[_FLASH] = ModuleType(_FLASH)
    sys.modules[_FLASH].__path__ = [str(CHECKOUT.joinpath(*_FLASH.split(".")))]


def pytest_sessionfinish():
    assert Path(sys.modules["aiter"].__file__).is_relative_to(CHECKOUT)
