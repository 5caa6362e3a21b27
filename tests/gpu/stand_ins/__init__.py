"""Torch code in place of AITER's compiled kernels, written from AITER's source."""


def require_dense_16_bit(*tensors):
    assert all(x.is_contiguous() and x.element_size() == 2 and x.numel() for x in tensors)
