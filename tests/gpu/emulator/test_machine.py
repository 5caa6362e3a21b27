"""The emulator itself: that it notices a wrong kernel, and rounds as torch does."""

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.emulator.machine.kernel import Fault


@triton.jit
def copy(target, source, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@triton.jit
def divide(quotients, a, b, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(quotients + at, tl.div_rn(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize("target, source, verb", [(255, 256, "wrote"), (256, 255, "read")])
def test_one_element_too_many_is_a_fault(target, source, verb):
    with pytest.raises(Fault, match=f"copy at 0x.* it {verb} .*outside its tensors"):
        copy[(1,)](torch.zeros(target), torch.zeros(source), 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "fp8"], ids=str)
def test_conversions_round_to_even(gpu, dtype):
    if dtype == "fp8":
        dtype = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else torch.float8_e4m3fn
    exact = torch.arange(-1024, 1024) * 2.0 ** -(torch.arange(2048) % 16 + 3)  # with many ties
    wide = torch.cat([exact, exact * (1 + 2**-11)])
    narrow, widened = torch.empty_like(wide, dtype=dtype), torch.empty_like(wide)
    copy[(1,)](narrow, wide, len(wide))
    copy[(1,)](widened, narrow, len(wide))
    assert torch.equal(narrow.float(), wide.to(dtype).float())
    assert torch.equal(widened, narrow.float())


def test_division_is_exact():
    """Its steps depend on a multiply-add that rounds once."""
    a, b, quotients = torch.randn(3, 1024, generator=torch.Generator().manual_seed(0))
    divide[(1,)](quotients, a, b, len(a))
    assert torch.equal(quotients, a / b)
