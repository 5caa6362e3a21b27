"""Known ways for a scheduler to fail, one by one, on vLLM's real engine core.

`Clients` checks every token against a sequential run, and `drain` that nothing has leaked.
"""

import pytest
import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from atom_plugin.hosts.vllm.scheduler import AtomScheduler, nan_counts
from atom_plugin.scheduling.counters import Counters
from atom_plugin.scheduling.ledger import NAN_TOKEN, NONE_ALLOWED, NONE_ALLOWED_TOKEN
from tests.simulation.core import (
    Clients,
    Job,
    Scenario,
    Violation,
    continuation,
    prompt,
    simulate,
    step_until,
)
from tests.simulation.vllm_driver import VllmEngine

STOCK = None


def start(scheduler=AtomScheduler, inline=False, **settings):
    scenario = Scenario(**settings)
    engine = VllmEngine(scenario, scheduler, inline)
    return engine, Clients(engine, scenario.windows)


def chunks(engine, job):
    sizes = (step.num_scheduled_tokens.get(job.id) for step in engine.executor.steps)
    return [size for size in sizes if size]


def all_complete(clients):
    return clients.received == clients.expected and not clients.errors


class Forgetful(AsyncScheduler):
    """Reserves nothing for a prompt that hits the cache and ends in its first chunk."""

    def _update_after_schedule(self, step):
        super()._update_after_schedule(step)
        for new in step.scheduled_new_reqs:
            if new.num_computed_tokens:
                self.requests[new.req_id].num_output_placeholders = 0


class OursOverForgetful(AtomScheduler, Forgetful):
    pass


def resend_long_prompt(scheduler):
    engine, clients = start(scheduler, max_length=34_000, kv_tokens=34_016, step_tokens=16_384)
    first = clients.add(Job("first", prompt(33_588), 3))
    clients.drain()
    again = clients.add(Job("again", first.prompt, 3))
    clients.drain()
    assert chunks(engine, first) == [16_384, 16_384, 820, 1, 1]
    assert chunks(engine, again) == [4, 1, 1]
    assert all_complete(clients)
    assert list(engine.requests[1].all_token_ids) == first.prompt + clients.expected[first]
    return engine.scheduler.ledger.counters


def test_long_prompt_sent_again_needs_no_back_fill():
    assert resend_long_prompt(AtomScheduler) == Counters()


def test_withheld_reservation_is_back_filled():
    assert resend_long_prompt(OursOverForgetful) == Counters(placeholders_backfilled=1)


class ForgetsDrafts(AsyncScheduler):
    """In one step it reserves no slots for the drafts. vLLM bears a count of 0, but not of 1."""

    def _update_after_schedule(self, step):
        super()._update_after_schedule(step)
        for request_id in step.num_scheduled_tokens:
            request = self.requests[request_id]
            if self.current_step == 3:
                request.num_output_placeholders = 1
            request.next_decode_eligible_step = self.current_step + 2  # after this step has landed


class OursOverForgetsDrafts(AtomScheduler, ForgetsDrafts):
    pass


def accept_drafts_with_no_slots(scheduler):
    engine, clients = start(scheduler, drafts=3)
    engine.executor.draft = lambda row, count: row.truth[len(row.tokens) :][:count]
    clients.add(Job("drafted", prompt(10), 21))
    clients.drain()
    assert all_complete(clients)
    return engine


def test_drafts_with_no_slots_are_back_filled():
    engine = accept_drafts_with_no_slots(OursOverForgetsDrafts)
    assert engine.scheduler.ledger.counters == Counters(placeholders_backfilled=3)


def test_drafts_with_no_slots_break_the_engine_without_the_ledger():
    # With vLLM's assert gone, the count goes negative and a step overruns the request's blocks.
    with pytest.raises(AssertionError if __debug__ else IndexError):
        accept_drafts_with_no_slots(ForgetsDrafts)


class NeverZeroes(AsyncScheduler):
    """Preempts a request, and leaves its placeholders as they were."""

    def _preempt_request(self, request, *args, **kwargs):
        counts = {name: value for name, value in vars(request).items() if "placeholder" in name}
        super()._preempt_request(request, *args, **kwargs)
        vars(request).update(counts)


class OursOverNeverZeroes(AtomScheduler, NeverZeroes):
    pass


def preempt_in_flight(scheduler, depth, drafts=0):
    engine, clients = start(
        scheduler, steps_in_flight=depth, kv_tokens=96, max_length=96, drafts=drafts
    )
    clients.add(Job("survivor", prompt(20), 50))
    clients.add(Job("victim", prompt(21), 50))
    clients.drain()
    assert engine.requests[1].num_preemptions == (2 if drafts else 1) and all_complete(clients)
    return engine


@pytest.mark.parametrize("depth", [2, 4])
def test_placeholders_that_the_host_leaves_are_zeroed(depth):
    counters = preempt_in_flight(OursOverNeverZeroes, depth).scheduler.ledger.counters
    assert counters == Counters(placeholders_zeroed=depth - 1, stale_outputs=depth - 1)


def test_the_placeholders_of_drafts_are_zeroed_too():
    counters = preempt_in_flight(OursOverNeverZeroes, depth=2, drafts=3).scheduler.ledger.counters
    # It is preempted with a verify step in flight, and again with the prefill that resumed it.
    assert counters == Counters(placeholders_zeroed=4 + 1, stale_outputs=2)


def test_placeholders_that_the_host_leaves_break_the_request_without_the_ledger():
    with pytest.raises(Violation):
        preempt_in_flight(NeverZeroes, depth=4)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_preemption_zeroes_placeholders_and_delivers_stale_output_once(depth):
    engine, clients = start(steps_in_flight=depth, kv_tokens=96, max_length=96)
    clients.add(Job("survivor", prompt(20), 50))
    job = clients.add(Job("victim", prompt(21), 50))
    victim, ledger = engine.requests[1], engine.scheduler.ledger

    step_until(clients, lambda: victim.num_preemptions)
    dispatched = len(chunks(engine, job))
    while victim.num_in_flight_tokens:
        assert victim.status == RequestStatus.PREEMPTED
        assert victim.num_output_placeholders == ledger.placeholders(victim) == 0
        clients.step()
    assert len(clients.received[job]) == dispatched
    clients.drain()

    assert all_complete(clients) and len(clients.received[job]) == 50
    assert victim.num_preemptions == 1
    assert ledger.counters == Counters(placeholders_zeroed=depth - 1, stale_outputs=depth - 1)


def test_no_placeholder_enters_a_recomputed_context():
    engine, clients = start(drafts=3, steps_in_flight=3, step_tokens=24)
    decoding = clients.add(Job("decoding", prompt(10), 40))
    prefilling = clients.add(Job("prefilling", prompt(200), 10))
    step_until(clients, lambda: len(clients.received[decoding]) > 2)
    assert [request.num_output_placeholders for request in engine.requests] == [8, 0]
    assert 0 < engine.requests[1].num_computed_tokens < 200
    contexts = {job.id: job.prompt + clients.received[job] for job in (decoding, prefilling)}
    steps_before = len(engine.executor.steps)

    engine.reset_cache()
    clients.drain()

    resumed = [
        new for step in engine.executor.steps[steps_before:] for new in step.scheduled_new_reqs
    ]
    assert len(resumed) == 2
    for new, job in zip(resumed, (decoding, prefilling), strict=True):
        assert list(new.prompt_token_ids) == job.prompt  # Penalties tell the two apart by this.
    assert engine.executor.admitted[-2:] == list(contexts.values())
    assert all_complete(clients)
    assert engine.scheduler.ledger.counters == Counters(placeholders_zeroed=8, stale_outputs=2)


def test_middle_chunk_of_a_recompute_emits_nothing():
    engine, clients = start(max_length=512)
    job = clients.add(Job("long", prompt(128), 220))
    step_until(clients, lambda: engine.requests[0].num_tokens == 337)
    steps_before = len(chunks(engine, job))

    def sample_after_every_chunk(output):
        output.sampled_token_ids = [tokens or [7] for tokens in output.sampled_token_ids]

    engine.executor.tamper = sample_after_every_chunk
    engine.reset_cache()
    clients.drain()

    assert chunks(engine, job)[steps_before:][:3] == [256, 81, 1]
    assert all_complete(clients)
    assert engine.scheduler.ledger.counters == Counters(placeholders_zeroed=1, stale_outputs=1)


def test_same_steps_and_preemptions_as_stock():
    preemptions = 0
    for seed in range(40):
        scenario = Scenario.from_seed(seed)
        if not scenario.priorities:  # under which stock gives wrong tokens
            ours, stock = (
                simulate(VllmEngine(scenario, scheduler), scenario, aborts=False)
                for scheduler in (AtomScheduler, STOCK)
            )
            assert (ours["steps"], ours["preemptions"]) == (stock["steps"], stock["preemptions"])
            preemptions += ours["preemptions"]
    assert preemptions >= 10


def withdraw_a_planned_chunk(scheduler, **settings):
    engine, clients = start(
        scheduler, priorities=True, chunk_tokens=64, max_length=384, step_tokens=512, **settings
    )
    clients.add(Job("short", prompt(1), 2, priority=5))
    victim = clients.add(Job("victim", prompt(320), 4, priority=9))
    clients.step()
    clients.add(Job("urgent", prompt(160), 4, priority=0))
    clients.drain()
    clients.add(Job("later", victim.prompt, 4))
    clients.drain()
    assert engine.requests[1].num_preemptions == 1
    assert all_complete(clients)
    return engine


WITHDRAWALS = [{"kv_tokens": 400}, {"kv_tokens": 400, "steps_in_flight": 1}]


@pytest.mark.parametrize("settings", WITHDRAWALS)
def test_chunk_withdrawn_from_its_step_is_never_a_cache_hit(settings):
    engine = withdraw_a_planned_chunk(AtomScheduler, **settings)
    assert engine.scheduler.ledger.counters == Counters()


@pytest.mark.parametrize("settings", WITHDRAWALS)
def test_stock_resumes_on_the_withdrawn_chunk(settings):
    with pytest.raises(Violation, match="wrong tokens for victim"):
        withdraw_a_planned_chunk(STOCK, **settings)


def test_abort_during_the_last_chunk_leaks_no_token():
    engine, clients = start(step_tokens=64)
    job = clients.add(Job("aborted", prompt(100), 5))
    step_until(clients, lambda: chunks(engine, job) == [64, 36])
    assert engine.scheduler.ledger.placeholders(engine.requests[0]) == 1
    clients.abort(job)
    clients.drain()
    assert clients.received[job] == []
    assert engine.scheduler.ledger.counters == Counters()


def reuse_an_id_in_flight(scheduler):
    engine, clients = start(scheduler)
    old = clients.add(Job("same", prompt(30), 5))
    clients.step()
    clients.abort(old)
    new = clients.add(Job("same", prompt(31), 5))
    clients.drain()
    assert clients.received == {old: [], new: new.expected()}
    return engine


def test_old_output_does_not_land_on_a_reused_id():
    assert reuse_an_id_in_flight(AtomScheduler).scheduler.ledger.counters == Counters()


def test_stock_lands_old_output_on_a_reused_id():
    with pytest.raises(Violation, match="wrong tokens for same"):
        reuse_an_id_in_flight(STOCK)


@pytest.mark.parametrize("pause", [False, True])
@pytest.mark.parametrize("depth", [2, 4])
def test_cache_reset_drops_exactly_what_was_in_flight(depth, pause):
    engine, clients = start(steps_in_flight=depth)
    job = clients.add(Job("running", prompt(40), 20))
    step_until(clients, lambda: len(clients.received[job]) == 5)
    engine.reset_cache()
    if pause:
        engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        step_until(clients, lambda: not engine.busy())
        assert len(clients.received[job]) == 5 and engine.scheduler.status().paused
        engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    clients.drain()

    dropped = depth - 1
    assert all_complete(clients)
    assert chunks(engine, job)[: 6 + dropped] == [40, *[1] * (4 + dropped), 40 + 5]
    assert engine.scheduler.ledger.counters == Counters(0, dropped, dropped, 0)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_speculation_changes_no_token(depth):
    # Admitted a token each, the three then want twelve tokens a step, so one misses steps.
    engine, clients = start(drafts=3, steps_in_flight=depth, step_tokens=6)
    jobs = [clients.add(Job(f"job-{n}", prompt(1, n), 40)) for n in range(3)]
    accepted = []
    engine.executor.tamper = lambda output: accepted.extend(map(len, output.sampled_token_ids))
    clients.drain()

    assert all_complete(clients)
    assert {1, 2, 3, 4} <= set(accepted)
    ran = [
        "".join(str(int(job.id in step.num_scheduled_tokens)) for step in engine.executor.steps)
        for job in jobs
    ]
    assert any("0" in steps.strip("0") for steps in ran)
    assert engine.scheduler.ledger.counters == Counters()


@pytest.mark.parametrize("depth", [1, 2])
def test_no_token_passes_a_stop_inside_accepted_drafts(depth):
    engine, clients = start(drafts=3, steps_in_flight=depth)
    runs = []
    engine.executor.tamper = lambda output: runs.extend(map(list, output.sampled_token_ids))
    stopped_inside = 0
    for position in range(1, 12):
        stop = continuation(prompt(9), 12)[position]
        job = clients.add(Job(f"job-{position}", prompt(9), 20, stop_token=stop))
        runs.clear()
        clients.drain()
        assert clients.received[job][-1] == stop
        stopped_inside += any(stop in run[:-1] for run in runs)
    assert stopped_inside and all_complete(clients)
    assert engine.scheduler.ledger.counters == Counters()


def sample(tokens):
    def tamper(output):
        output.sampled_token_ids[output.req_ids.index("broken")] = tokens

    return tamper


def report_nans(output):
    output.num_nans_in_logits = {"broken": 3, "healthy": 0}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "tamper, reason",
    [
        (sample([NAN_TOKEN]), "NaN logits"),
        (report_nans, "NaN logits"),
        (sample([-1]), "invalid token -1"),
        (sample([]), "0 tokens from a step owing 1"),
        (sample([5, 6]), "2 tokens from a step owing 1"),
    ],
)
def test_bad_output_fails_its_request_alone(tamper, reason, depth):
    engine, clients = start(steps_in_flight=depth)
    broken = clients.add(Job("broken", prompt(40), 10))
    healthy = clients.add(Job("healthy", prompt(41), 10))
    step_until(clients, lambda: len(engine.executor.steps) == 3)
    engine.executor.tamper, untouched = tamper, engine.executor.tamper
    clients.step()
    engine.executor.tamper = untouched
    clients.drain()
    again = clients.add(Job("again", broken.prompt, 2))
    clients.drain()

    assert clients.errors == {broken: f"atom: request failed: {reason}"}
    assert clients.received[broken] == broken.expected()[:3]
    assert clients.received[healthy] == healthy.expected()
    assert chunks(engine, again)[0] == 40  # The failed request's KV is not trusted.
    assert engine.scheduler.ledger.counters == Counters(requests_failed=1)


def cached_tokens(engine, request):
    return engine.scheduler.kv_cache_manager.get_computed_blocks(request)[1]


@pytest.mark.parametrize("token", [NAN_TOKEN, None], ids=["NaN", "sound"])
@pytest.mark.parametrize("fate", ["preempted", "aborted"])
def test_kv_that_gave_nan_leaves_the_cache_though_its_blocks_were_freed(fate, token):
    engine, clients = start()
    job = clients.add(Job("broken", prompt(40), 10))
    if token:
        engine.executor.tamper = sample([token])
    clients.step()
    engine.executor.tamper = lambda output: None
    scheduler, request = engine.scheduler, engine.requests[0]
    assert request.num_in_flight_tokens == 40
    if fate == "aborted":
        clients.abort(job)
    else:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, 0.0)
    assert cached_tokens(engine, request) == 32
    scheduler.set_pause_state(PauseState.PAUSED_ALL)  # The step lands before it is resumed.
    step_until(clients, lambda: not engine.core.batch_queue)

    assert cached_tokens(engine, request) == (0 if token else 32)
    assert bool(clients.errors) == (fate == "preempted" and token is not None)
    scheduler.set_pause_state(PauseState.UNPAUSED)
    clients.drain()


def test_a_request_that_allows_no_token_is_no_failure_of_the_server():
    engine, clients = start(steps_in_flight=1)
    broken = clients.add(Job("broken", prompt(40), 10))
    engine.executor.tamper = sample([NONE_ALLOWED_TOKEN])
    clients.step()
    engine.executor.tamper = lambda output: None
    clients.drain()
    assert clients.errors == {broken: NONE_ALLOWED.reason}
    assert cached_tokens(engine, engine.requests[0]) == 32
    assert engine.scheduler.ledger.counters == Counters()


@pytest.mark.parametrize("counted_by_request", [True, False])
def test_nan_counts_beside_drafts_are_trusted_only_if_we_paired_them(
    monkeypatch, counted_by_request
):
    """vLLM counts them by row and reports them by request, so they may be a neighbour's."""
    monkeypatch.setattr(nan_counts, "is_installed", lambda: counted_by_request)
    engine, clients = start(drafts=3)
    job = clients.add(Job("broken", prompt(40), 10))
    clients.step()
    engine.executor.tamper = report_nans
    clients.drain()
    assert clients.errors == (
        {job: "atom: request failed: NaN logits"} if counted_by_request else {}
    )


def test_nans_are_counted_in_the_rows_that_gave_a_token():
    counts, starts = torch.tensor([0, 0, 7, 0, 0, 5, 0, 9]), torch.tensor([0, 3, 4, 7])
    assert nan_counts.by_request(counts, starts, torch.tensor([2, 1, 2, 0])).tolist() == [
        0,
        0,
        5,
        0,
    ]


class Miscounting(AsyncScheduler):
    def _update_after_schedule(self, step):
        super()._update_after_schedule(step)
        if self.current_step == 3:
            self.requests["broken"].num_output_placeholders += 1


class OursOverMiscounting(AtomScheduler, Miscounting):
    pass


def test_broken_count_fails_its_request_alone():
    engine, clients = start(OursOverMiscounting, step_tokens=2, max_running=2)
    healthy = clients.add(Job("healthy", prompt(1), 10))
    broken = clients.add(Job("broken", prompt(1, seed=1), 10))
    clients.drain()
    assert clients.errors == {broken: "atom: request failed: 2 placeholders for 1 tokens"}
    assert clients.received == {healthy: healthy.expected(), broken: broken.expected()[:2]}
    assert engine.scheduler.ledger.counters == Counters(requests_failed=1)


@pytest.mark.parametrize("length, fitted", [(100, 0), (60, 5)], ids=["prompt", "output"])
def test_request_too_big_for_the_cache_fails_alone(length, fitted):
    engine, clients = start(kv_tokens=64)
    big = clients.add(Job("big", prompt(length), 10))
    behind = clients.add(Job("behind", prompt(10), 10))
    clients.drain()
    reason = f"its {length + fitted} tokens do not fit in the KV cache"
    assert clients.errors == {big: f"atom: request failed: {reason}"}
    assert clients.received == {big: big.expected()[:fitted], behind: behind.expected()}
    assert engine.scheduler.ledger.counters.requests_failed == 1


def test_cache_hit_equals_miss():
    engine, clients = start()
    miss = clients.add(Job("miss", prompt(40), 30))
    clients.drain()
    hit = clients.add(Job("hit", miss.prompt, 30))
    reply = clients.add(Job("reply", miss.prompt + miss.expected(), 5))
    clients.drain()
    assert [chunks(engine, job)[0] for job in (miss, hit, reply)] == [40, 8, 6]
    assert clients.received[hit] == clients.received[miss] and all_complete(clients)


@pytest.mark.parametrize("inline, computed", [(False, 2), (True, 1)])
def test_first_token_does_not_wait_behind_an_inline_step(inline, computed):
    engine, clients = start(inline=inline)
    job = clients.add(Job("only", prompt(10), 5))
    step_until(clients, lambda: clients.received[job])
    assert len(chunks(engine, job)) == computed
    clients.drain()
    assert len(chunks(engine, job)) == 5 and all_complete(clients)


@pytest.mark.parametrize("inline, wasted", [(False, 1), (True, 0)])
def test_a_request_that_stops_runs_no_further_inline_step(inline, wasted):
    engine, clients = start(inline=inline)
    job = clients.add(Job("stops", prompt(10), 20, stop_token=continuation(prompt(10), 5)[-1]))
    clients.drain()
    assert len(chunks(engine, job)) == len(job.expected()) + wasted and all_complete(clients)


@pytest.mark.parametrize("inline, waited", [(False, 1), (True, 0)])
def test_last_token_does_not_wait_behind_an_inline_step(inline, waited):
    engine, clients = start(inline=inline)
    short, long = (clients.add(Job(f"{count}", prompt(10), count)) for count in (5, 20))
    step_until(clients, lambda: len(clients.received[short]) == 5)
    assert len(chunks(engine, long)) == 5 + waited
    step_until(clients, lambda: len(clients.received[long]) == 10)
    assert len(chunks(engine, long)) == 11  # Other tokens do wait.
    clients.drain()
    assert all_complete(clients)


def test_a_step_that_lands_early_gives_the_engine_no_cause_to_sleep():
    engine, _ = start(inline=True)
    for count in (5, 20):
        engine.add(Job(f"{count}", prompt(10), count))
    assert all(engine.core.step_fn()[1] for _ in range(15))


def test_status_tells_work_from_waiting_on_a_client():
    engine, _ = start(max_running=1)
    status = engine.scheduler.status
    assert not status().has_work
    session = Job("session", prompt(10), 9, stop_token=continuation(prompt(10), 2)[1])
    engine.add(session, resumable=True)
    assert status().has_work

    tokens = [token for _ in range(6) for output in engine.step() for token in output.tokens]
    assert tokens == session.expected()
    assert engine.requests[0].status == RequestStatus.WAITING_FOR_STREAMING_REQ
    assert status().steps_landed == 3
    assert status().counters == Counters(placeholders_zeroed=1, stale_outputs=1)

    engine.add(Job("queued behind it", prompt(11), 2))
    assert [engine.step() for _ in range(3)] == [[], [], []]
    assert not status().has_work
    engine.abort(session)
    assert status().has_work
