"""The shared tests of every op, with this GPU's tiles and with MI355X's."""

from dataclasses import replace

import pytest

from atom_plugin.kernels.triton.backend import TritonBackend
from tests.kernels.test_delta_net import StatePromises
from tests.kernels.test_ops import Ops


class TestTriton(Ops, StatePromises):
    @pytest.fixture(params=["own", "gfx950"])
    def backend(self, request, gpu):
        return TritonBackend(gpu if request.param == "own" else replace(gpu, arch=request.param))
