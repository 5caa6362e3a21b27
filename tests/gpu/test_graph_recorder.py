"""The graph recorder replays sound ops, and fails on whatever a device's graph gets wrong."""

import functools

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.graphs.memory import GraphError
from tests.gpu.graphs.recorder import Graph, launch


@triton.jit
def _gather(out, x, indices):
    tl.store(out + tl.program_id(0), tl.load(x + tl.load(indices + tl.program_id(0))))


def captured(step):
    graph = Graph()
    with graph.capture():
        step()
    return graph


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_makes_the_launches_on_new_data_and_runs_no_python(mode):
    x, indices, out, runs = torch.zeros(4), torch.arange(4), torch.ones(2, 2), []

    def step():
        runs.append((x.is_cuda, torch.cuda.is_current_stream_capturing()))
        gathered = torch.empty_like(x)
        _gather[lambda arguments: (len(arguments["x"]),)](gathered, x + 1, indices)
        gathered[3:] = 0
        doubled = launch("compiled", lambda y: y * y.tolist()[0], gathered)
        out.copy_(doubled.view(2, 2).t().reshape(4).view(2, 2))

    with mode():
        graph = captured(step)
        assert out.tolist() == [[1, 1], [1, 1]]
        x.copy_(torch.tensor([5, 6, 7, 1]))
        indices.copy_(torch.tensor([3, 2, 1, 0]))
        graph.replay()
    assert out.tolist() == [[4, 14], [16, 0]] and runs == [(True, True)]


def _set_one(x):
    x[0] = 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "op, fault",
    [
        (lambda x: x.max().item(), "waits"),
        (lambda x: x.tolist(), "waits"),
        (lambda x: x.cpu(), "waits"),
        (lambda x: x.numpy(), "waits"),
        (lambda x: int(x[0]), "waits"),
        (lambda x: 1 if x.any() else 0, "waits"),
        (lambda x: x[: x[1]], "waits"),
        (lambda x: torch.equal(x, x), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.nonzero(), "waits"),
        (lambda x: torch.where(x > 0), "waits"),
        (lambda x: x.unique(), "waits"),
        (lambda x: x.bincount(), "waits"),
        (lambda x: x.repeat_interleave(x), "waits"),
        (lambda x: torch.cuda.synchronize(), "waits"),
        (lambda x: x + torch.tensor([1, 2, 3]), "copies"),
        (lambda x: x + torch.as_tensor([1, 2, 3]), "copies"),
        (lambda x: x * x.new_tensor(2), "copies"),
        (lambda x: x[[0, 2]], "copies"),
        (_set_one, "copies"),
    ],
)
def test_a_capture_stops_at_traffic_with_the_host(op, fault, mode):
    x = torch.arange(3)
    with mode(), pytest.raises(GraphError, match=rf"at test_graph_recorder.py:\d+ {fault}"):
        captured(lambda: op(x))


@pytest.mark.parametrize(
    "op, difference",
    [
        (lambda x, length: x.mul_(length), r"argument \[1\] is 1, and then 3"),
        (lambda x, length: x[:length].zero_(), r"shape=\(1,\).*shape=\(3,\)"),
        (lambda x, length: _gather[(length,)](x, x, x), "grid.* is 1, and then 3"),
        (lambda x, length: x.neg_() if length > 2 else x.abs_(), "abs_.* and then aten.neg_"),
        (lambda x, length: length > 2 and x.neg_(), "None, and then aten.neg_"),
    ],
    ids=["scalar", "shape", "grid", "kernel", "extra launch"],
)
def test_a_python_value_is_frozen(op, difference):
    x = torch.arange(3)
    short, same, long = (captured(functools.partial(op, x, length)) for length in (1, 1, 3))
    short.require_same_launches(same)
    with pytest.raises(GraphError, match=f"depends on the batch: .*{difference}"):
        short.require_same_launches(long)


@pytest.mark.parametrize("lose", ["evict", "resize"])
def test_memory_from_outside_must_stay_in_place(lose):
    offsets, out = functools.lru_cache(maxsize=1)(torch.arange), torch.zeros(3, dtype=torch.int64)
    offsets(3)  # in the warm-up
    graph = captured(lambda: out.copy_(offsets(3)))
    graph.replay()
    assert out.tolist() == [0, 1, 2]
    if lose == "evict":
        offsets(4)
    else:
        offsets(3).resize_(1 << 20)
    with pytest.raises(GraphError, match=r"copy_.*int64\[3\] has been freed or moved"):
        graph.replay()


def test_memory_of_the_pool_must_not_be_kept():
    workspace = functools.cache(torch.zeros)
    with pytest.raises(GraphError, match=r"kept after the capture: aten.zeros"):
        captured(lambda: workspace(3).add_(1))


def test_memory_of_the_pool_is_uninitialised():
    x, out = torch.ones(3), torch.zeros(3)
    captured(lambda: out.copy_(torch.empty_like(x).add_(x))).replay()
    assert out.isnan().all()
    with pytest.raises(GraphError, match=r"_gather at .* outside the tensors"):
        captured(lambda: _gather[(3,)](out, x, x.new_empty(3, dtype=torch.int32)))
