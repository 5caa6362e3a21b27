"""Whole models in the GPU's own graphs, captured on a host's dummy batch and replayed on others."""

import pytest
import torch

from tests.gpu.graphs.decoding import CapturedDecoder
from tests.gpu.graphs.hosts import Sglang, Vllm
from tests.gpu.graphs.models import MODELS


class _InARealGraph(CapturedDecoder):
    def _capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._step()
        return graph

    def _check_nothing_is_frozen(self, lengths):
        """A real graph does not show its launches."""
        self._check_replay(lengths)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("host", [Vllm, Sglang])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "fused all-reduce"])
def test_a_replay_gives_what_an_eager_step_does(tmp_path, checked, name, host, drafts):
    folder = MODELS[name].save(tmp_path)
    with torch.inference_mode():
        _InARealGraph(MODELS[name], folder, checked, host, drafts).check()
