"""What only the `cpu` back end promises: the same bits however the work is cut up, and safety."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection, Unsupported
from atom_plugin.kernels.verify import cases, paged_cases
from tests.kernels.backends import CPU_TIERS, cpu_backend
from tests.kernels.test_ops import (
    CLAMPED,
    REFERENCE,
    check,
    check_coded,
    each_coding,
    each_dtype,
    latent,
    random_logits,
    sampling,
)
from tests.models.families import save
from tests.runner import Runner

CPU = torch.device("cpu")


@pytest.fixture(params=CPU_TIERS)
def backend(request):
    backend = cpu_backend(request.param)
    threads = backend.library.threads
    yield backend
    backend.library.threads = threads


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@each_dtype
@pytest.mark.parametrize("gated", [False, True])
def test_linear_across_every_block_boundary(backend, dtype, gated):
    check(cases.linear, backend, dtype, dtype, 110, 1001, 531, True, gated)
    check(cases.linear, backend, dtype, dtype, 1100, 9, 5, False, gated)


@each_dtype
def test_a_row_of_a_linear_ignores_its_neighbours(backend, dtype):
    op = backend.vocabulary(normal(200, 900, dtype=dtype))
    x, together = normal(120, 900, dtype=dtype), torch.empty(120, 200)
    op.logits(together, x)
    for rows in [*range(1, 15), 25, 97]:
        backend.library.threads = 1 + rows % 5
        some = torch.empty(rows, 200)
        op.logits(some, x[-rows:])
        assert torch.equal(some, together[-rows:])


@each_dtype
def test_experts_across_every_block_boundary(backend, dtype):
    check(cases.experts, backend, dtype, dtype, 1100, 40, 9, 3, 2, CLAMPED)
    check(cases.experts, backend, dtype, dtype, 30, 801, 290, 3, 2)


@each_coding
def test_a_quantised_row_ignores_its_neighbours(backend, coding):
    check_coded(cases.linear, backend, torch.bfloat16, 110, 1696, 290, True, coding=coding)
    op = backend.vocabulary(
        cases.Inputs(backend, torch.bfloat16).projection(70, 1696, False, coding=coding).weight
    )
    x, together = normal(40, 1696, dtype=torch.bfloat16), torch.empty(40, 70)
    x[0, 5], x[1, 900] = torch.nan, 1e4
    op.logits(together, x)
    assert together[0].isnan().all()
    for rows in (1, 2, 5, 13):
        backend.library.threads = 1 + rows % 5
        some = torch.empty(rows, 70)
        op.logits(some, x[-rows:])
        assert torch.equal(some, together[-rows:])


def test_head_linear_in_several_slabs(backend):
    check(cases.head_linear, backend, torch.float32, torch.float32, 300, 12, 9, 5)


def test_the_indexer_in_several_waves():
    """Its scores would fill the workspace more than once."""
    spec = AttentionSpec(2, 1, 8, 1.0, torch.bfloat16, latent=0, index_topk=300)
    found, wanted = (
        paged_cases.selection(each.indexer(spec), CPU, spec, [(30_000, 150), (20, 1)])
        for each in (cpu_backend(CPU_TIERS[0]), REFERENCE)
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("key", [-1, 20])
def test_a_selected_key_is_checked(key):
    op = cpu_backend("portable").attention(spec := latent(torch.float32, index_topk=4))
    batch, blocks = paged_cases.paged_batch([(19, 1)], paged_cases.VLLM_PAGING, CPU)
    plan, cache = op.new_plan(Limits(1, 1, 20)), KVCache.within(normal(blocks, 1, 16, 56), spec)
    plan.update(batch)
    with pytest.raises(ValueError, match="selected key"):
        op.run(normal(1, 120), normal(1, 168), cache, plan, torch.tensor([[0, 1, 2, key]]).int())


def small_experts(backend, dtype):
    gate, up, down = normal(3, 6, 70, 70, dtype=dtype) / 8
    return backend.experts(ExpertWeights(*map(Projection, (gate, up, down))))


@each_dtype
def test_a_token_of_the_experts_ignores_its_neighbours(backend, dtype):
    op, x, scores = small_experts(backend, dtype), normal(150, 70, dtype=dtype), normal(150, 6)
    weights, ids = scores.topk(3)
    choice, together = ExpertChoice(scores, ids.int(), weights), torch.empty_like(x)
    op(together, x, choice)
    for rows in (1, 2, 5, 13, 40):
        backend.library.threads = 1 + rows % 5
        some = torch.empty_like(x[:rows])
        op(some, x[-rows:], ExpertChoice(*(each[-rows:] for each in choice)))
        assert torch.equal(some, together[-rows:])


@pytest.mark.parametrize("expert", [-1, 6])
def test_an_expert_id_is_checked(backend, expert):
    x, ones = normal(1, 70), torch.ones(1, 1)
    with pytest.raises(ValueError, match="expert id"):
        small_experts(backend, x.dtype)(x, x, ExpertChoice(ones, ones.int() * expert, ones))


class Sequence:
    """One sequence whose keys and values are already in the cache."""

    def __init__(self, backend, spec, length, paging=paged_cases.VLLM_PAGING):
        self.op, self.paging, self.length = backend.attention(spec), paging, length
        self.plan = self.op.new_plan(Limits(length, 1, length))
        self.batch, blocks = paged_cases.paged_batch([(0, length)], paging, CPU)
        shape = blocks, spec.kv_heads, paging.block_size, 2 * spec.head_dim
        self.cache = paged_cases.paged_cache(
            torch.full(shape, torch.nan, dtype=spec.dtype), paging, spec
        )
        self.q = normal(length, spec.heads * spec.head_dim, dtype=spec.dtype)
        self.k, self.v = normal(2, length, spec.kv_heads * spec.head_dim, dtype=spec.dtype)

    def write(self):
        self.plan.update(self.batch)
        self.op.rotate_and_cache(self.q, self.k, self.v, None, self.cache, self.plan)

    def attend(self, first, end):
        chunk, _ = paged_cases.paged_batch([(first, end - first)], self.paging, CPU)
        chunk.block_table = self.batch.block_table
        self.plan.update(chunk)
        out = torch.empty_like(self.q[first:end])
        self.op.run(out, self.q[first:end], self.cache, self.plan)
        return out


@each_dtype
@pytest.mark.parametrize("sliding_window", [None, 150])
def test_attention_ignores_chunks_threads_and_paging(backend, dtype, sliding_window):
    spec = AttentionSpec(6, 2, 40, 0.2, dtype, sliding_window)
    whole, paged = Sequence(backend, spec, 400), Sequence(
        backend, spec, 400, paged_cases.SGLANG_PAGING
    )
    whole.write(), paged.write()
    wanted = whole.attend(0, 400)
    assert wanted.isfinite().all()
    for first, size in [(0, 1), (127, 1), (128, 1), (399, 1), (290, 1), (120, 9), (201, 133)]:
        for threads in (1, 2, 5):
            backend.library.threads = threads
            assert torch.equal(paged.attend(first, first + size), wanted[first : first + size])


def test_attention_at_the_widest_head_and_the_largest_group(backend):
    spec = AttentionSpec(100, 1, 256, 0.06, torch.bfloat16)
    for sequences in ([(200, 1)], [(130, 3)]):
        check(paged_cases.attention, backend, spec.dtype, spec, sequences)


@pytest.mark.parametrize("sliding_window", [None, 16_000])
def test_split_attention_in_several_waves(backend, sliding_window):
    """A wave of three threads holds 60 segments of 96 rows, so a group outlasts two of them."""
    spec = AttentionSpec(24, 1, 256, 0.06, torch.bfloat16, sliding_window)
    batch, blocks = paged_cases.paged_batch([(16_381, 6)], paged_cases.VLLM_PAGING, CPU)
    memory = normal(blocks, 1, paged_cases.VLLM_PAGING.block_size, 512, dtype=spec.dtype)
    op, q = backend.attention(spec), normal(6, 24 * 256, dtype=spec.dtype)
    (plan := op.new_plan(Limits(6, 1, 1 << 15))).update(batch)
    results = q.new_zeros((3, *q.shape))
    for threads, out in zip((1, 3, 64), results, strict=True):
        backend.library.threads = threads
        op.run(out, q, KVCache.within(memory, spec), plan)
    assert (results == results[0]).all()


def test_split_and_whole_groups_in_one_step(backend):
    spec = AttentionSpec(4, 2, 32, 0.2, torch.bfloat16)
    sequences = [(3, 1), (2000, 5), (0, 60), (130, 1), (1500, 1)]
    backend.library.threads = 1
    wanted, *_ = paged_cases.attention(backend, spec, sequences)
    backend.library.threads = 3
    assert torch.equal(paged_cases.attention(backend, spec, sequences)[0], wanted)


@pytest.mark.parametrize("cached", [0, 300], ids=["whole", "split"])
def test_a_token_is_not_poisoned_by_a_later_one(backend, cached):
    backend.library.threads = 2
    sequence = Sequence(backend, AttentionSpec(2, 1, 32, 0.2, torch.bfloat16), cached + 30)
    sequence.write()
    before = sequence.attend(cached, cached + 30)
    sequence.v[cached + 20] = torch.inf
    sequence.write()
    after = sequence.attend(cached, cached + 30)
    assert torch.equal(after[:20], before[:20]) and not after[20:].isfinite().any()


def test_sampling_ignores_its_neighbours(backend):
    sampler, logits = backend.sampler(), random_logits(9, 3000)
    together = sampler.sample(logits, sampling(9, top_p=0.9)), sampler.log_softmax(logits)
    backend.library.threads = 1
    for r, row in enumerate(logits.split(1)):
        assert sampler.sample(row, sampling(1, top_p=0.9, positions=r)) == together[0][r]
        assert torch.equal(sampler.log_softmax(row)[0], together[1][r])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_as_in_torch(backend, dtype):
    """The residual is widened, added to and narrowed, which rounds every kind of value."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 64)
    norm = backend.norm(torch.ones(64, dtype=dtype), 1e-5)
    for added in (torch.zeros_like(values), values.roll(3), (values.float() / 1500).to(dtype)):
        residual = values.clone()
        norm(torch.empty_like(values), added, residual)
        torch.testing.assert_close(residual, values + added, atol=0, rtol=0, equal_nan=True)


def test_a_replay_equals_the_direct_calls(backend):
    linear, norm = backend.linear(Projection(normal(64, 64))), backend.norm(normal(64), 1e-5)
    x, y, out = torch.zeros(3, 5, 64)

    def step():
        linear(y, x)
        norm(out, y)

    replay = backend.record(step)
    x.copy_(normal(5, 64))
    replay()
    replayed = out.clone()
    out.zero_()
    step()
    assert torch.equal(out, replayed) and out.any()


@pytest.mark.parametrize(
    "field, value, cause",
    [
        ("slots", 10**6, "slot"),
        ("positions", 20, "position"),
        ("positions", -1, "position"),
        ("block_table", 10**6, "block is outside"),
        ("block_table", -1, "block is outside"),
        ("seq_lens", 10**6, "longer than its block table"),
        ("seq_lens", 3, "shorter than its query"),
        ("query_start", -1, "outside q"),
    ],
)
def test_an_index_out_of_range_is_an_error(field, value, cause):
    s = Sequence(cpu_backend("portable"), AttentionSpec(2, 1, 32, 0.2, torch.float32), 20)
    getattr(s.batch, field).view(-1)[0] = value
    s.plan.update(s.batch)
    with pytest.raises(ValueError, match=cause):
        s.op.rotate_and_cache(s.q, s.k, s.v, torch.ones(20, 32), s.cache, s.plan)
        s.op.run(torch.empty_like(s.q), s.q, s.cache, s.plan)


def test_each_replay_checks_the_block_ids_anew():
    backend = cpu_backend("portable")
    s = Sequence(backend, AttentionSpec(2, 1, 32, 0.2, torch.float32), 20)
    s.write()
    out = torch.empty_like(s.q)
    replay = backend.record(lambda: [s.op.run(out, s.q, s.cache, s.plan) for _ in range(2)])
    replay()
    s.batch.block_table[0, 1] = 10**6  # in place, and the plan is not told
    with pytest.raises(ValueError, match="block is outside"):
        replay()


@pytest.mark.parametrize("differs", ["window", "cache", "block size", "rows", "plan"])
def test_one_layers_check_does_not_cover_another_kind(differs):
    backend, spec = cpu_backend("portable"), AttentionSpec(2, 1, 32, 0.2, torch.float32, 4)
    op, memory, q = backend.attention(spec), torch.zeros(4, 1, 16, 64), normal(1, 64)

    def planned(table):
        batch, _ = paged_cases.paged_batch([(30, 1)], paged_cases.VLLM_PAGING, CPU)
        batch.block_table = torch.tensor([table])
        (plan := op.new_plan(Limits(1, 1, 32))).update(batch)
        return plan

    plan = planned([-1, 3])  # The first block has left the window.
    other_op, other_q, other_memory, other_plan = {
        "window": (backend.attention(replace(spec, sliding_window=None)), q, memory, plan),
        "cache": (op, q, memory[:3], plan),
        "block size": (op, q, memory[:, :, :8], plan),
        "rows": (op, q[:0], memory, plan),
        "plan": (op, q, memory, planned([0, 4])),
    }[differs]

    def first():
        op.run(q, q, KVCache.within(memory, spec), plan)

    def both():
        first()
        other_op.run(other_q, other_q, KVCache.within(other_memory, spec), other_plan)

    first()
    with pytest.raises(ValueError, match=r"outside|longer than"):
        backend.record(both)()


@each_dtype
def test_copy_add_and_scale_equal_torchs(backend, dtype):
    x, scales = normal(20, 3, 50, dtype=dtype)[..., 5:42], normal(20, 1)
    s = Sequence(backend, AttentionSpec(2, 1, 32, 0.2, dtype), 20)
    s.batch.positions = s.batch.positions.flip(0)
    s.plan.update(s.batch)
    found, wanted = (normal(20, 3, 40, dtype=dtype) for _ in range(2))
    for each, out in ((backend, found), (REFERENCE, wanted)):
        each.copy(out[..., 3:], x)
        each.add(out[:, 1, :37], x[:, 2])
        each.scale_by_position(out[:, 0, :35], scales, s.plan)
    assert torch.equal(found, wanted)
    with pytest.raises(ValueError, match="a position has no scale"):
        backend.scale_by_position(found[:, 0], scales[:19], s.plan)


@pytest.mark.parametrize("token", [-1, 10])
def test_a_token_outside_the_vocabulary_is_an_error(token):
    vocabulary = cpu_backend("portable").vocabulary(normal(10, 8))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        vocabulary.embed(torch.empty(1, 8), torch.tensor([token]))


@pytest.mark.parametrize(
    "out", [torch.empty(3, 7), torch.empty(2, 8), torch.empty(3, 8).half(), torch.empty(8, 3).T]
)
def test_a_wrong_buffer_never_reaches_c(out):
    with pytest.raises(ValueError, match="out"):
        cpu_backend("portable").linear(Projection(normal(8, 4)))(out, normal(3, 4))


def test_what_is_not_covered_is_declared():
    with pytest.raises(Unsupported, match="576"):
        cpu_backend("portable").attention(AttentionSpec(1, 1, 640, 1.0, torch.float32))
    with pytest.raises(Unsupported, match="scale must be above 0"):
        cpu_backend("portable").attention(AttentionSpec(1, 1, 64, -1.0, torch.float32))
    with pytest.raises(Unsupported, match="float64"):
        cpu_backend("portable").linear(Projection(normal(4, 4).double()))
    with pytest.raises(AtomError, match="this CPU has only"):
        CpuBackend("sve")


def test_the_threads_survive_rival_callers_and_a_fork():
    backend = CpuBackend()
    backend.library.threads = 4
    op, x = backend.linear(Projection(normal(512, 64))), normal(20, 64)

    def product(_=None):
        out = torch.empty(20, 512)
        op(out, x)
        return out.numpy().tobytes()

    wanted = product()
    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(product, range(300))) == {wanted}
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(product() != wanted))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def sleeps_of_each_worker():
    threads = (psutil.Process(each.id) for each in psutil.Process().threads())
    workers = (each for each in threads if each.name() == "atom-kernels")
    return Counter({each.pid: each.num_ctx_switches().voluntary for each in workers})


def test_only_the_threads_in_use_wake():
    backend = CpuBackend()
    op, x, out = backend.linear(Projection(normal(512, 64))), normal(20, 64), torch.empty(20, 512)
    for threads in (8, 2, 5):
        backend.library.threads = threads
        before = sleeps_of_each_worker()
        for _ in range(100):  # On a busy machine, a worker misses some jobs.
            for _ in range(50):
                op(out, x)
                time.sleep(0.002)  # longer than a worker spins
            woken = sum(count > 10 for count in (sleeps_of_each_worker() - before).values())
            if woken >= threads - 1:
                break
        assert woken == threads - 1


def sleeps_once_all_are_asleep():
    for _ in range(3000):
        before = sleeps_of_each_worker()
        is_idle = all(psutil.Process(each).status() == psutil.STATUS_SLEEPING for each in before)
        if is_idle and before == sleeps_of_each_worker():
            return before
        time.sleep(0.01)
    raise AssertionError("a worker never sleeps")


def test_a_job_wakes_a_thread_for_each_task_but_the_callers():
    backend, x = CpuBackend(), torch.ones(800, 8)
    backend.library.threads = 64
    backend.copy(torch.empty_like(x), x)
    before = sleeps_once_all_are_asleep()
    for tasks in (1, 2, 7, 50, 100):
        backend.copy(torch.empty(8 * tasks, 8), x[: 8 * tasks])  # eight rows are a task
        after = sleeps_once_all_are_asleep()
        assert len(after - before) == min(tasks, 64) - 1
        before = after


@pytest.mark.parametrize("family", ["qwen3", pytest.param("glm_moe_dsa", marks=pytest.mark.slow)])
def test_a_model_has_the_same_bits_on_64_threads(tmp_path, family):
    backend, tokens = CpuBackend(), list(range(5, 205))
    runner = Runner(save(tmp_path, family), backend, torch.bfloat16)
    backend.library.threads = 1
    wanted = runner.logits(tokens)
    backend.library.threads = 64
    assert torch.equal(runner.logits(tokens, chunk=199), wanted)
