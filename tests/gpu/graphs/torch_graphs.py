"""Puts the recorder under torch.cuda's graphs, so that a host captures and replays by itself."""

import torch

from tests.gpu.graphs.recorder import Graph


class _LoggedGraph(Graph):
    def replay(self):
        super().replay()
        kernels = {each.name for each in self.launches if not each.name.startswith("aten.")}
        embeddings = [each for each in self.launches if "index_select" in each.name]
        tokens = embeddings[0].arguments[0][2].shape[0] if embeddings else "an earlier stage's"
        print(f"replayed a graph of {tokens} tokens:", *sorted(kernels), flush=True)

    def reset(self):
        self.launches.clear()


def install():
    torch.cuda.CUDAGraph = _LoggedGraph
    torch.cuda.graph = lambda cuda_graph, *_, **__: cuda_graph.capture()
