import collections
import os

import pytest

from tests.conftest import HOST

_COMPILED = os.environ.get("EMULATED_GPU") or os.environ.get("REAL_GPU")
if HOST == "vllm" and not _COMPILED:
    from tests.gpu import interpreter

    interpreter.install()  # before any test module imports a kernel


@pytest.fixture
def called(monkeypatch):
    """How often each AITER function is called."""
    from atom_plugin.kernels.aiter import calls
    from tests.gpu import aiter_bypass

    aiter_bypass.install()
    find, counts = calls.Call.find, collections.Counter()

    def counting_find(call):
        function = find(call)
        return lambda **keywords: (counts.update([call]), function(**keywords))[1]

    monkeypatch.setattr(calls.Call, "find", counting_find)
    return counts


@pytest.fixture
def newer_aiter(called, monkeypatch):
    """The compiled functions are those of the AITER in the hosts' images, not of PyPI's."""
    from tests.gpu import aiter_bypass

    aiter_bypass.as_newer_release(monkeypatch)


@pytest.fixture(autouse=True)
def mxfp8_setting(monkeypatch):
    """Building GPT-OSS's experts on AITER sets this, for the rest of the process."""
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "")
    monkeypatch.delenv("AITER_BF16_FP8_MOE_BOUND")
