"""Known ways for a scheduler to fail, one by one, on SGLang's real scheduler.

test_sglang_simulation.py runs this in a process of its own. `Clients` checks every token against a
sequential run, and `drain` that nothing has leaked.
"""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

# isort: off
from tests.simulation.sglang_driver import SglangEngine, host, rid  # It must load SGLang.

# isort: on
from atom_plugin.hosts.sglang import HOST
from atom_plugin.hosts.sglang.scheduler import AtomScheduler
from atom_plugin.scheduling.counters import Counters
from atom_plugin.scheduling.ledger import NONE_ALLOWED
from tests.simulation.core import (
    VOCAB,
    Clients,
    Job,
    Output,
    Scenario,
    Violation,
    continuation,
    prompt,
    simulate,
    step_until,
)

STOCK = None
BEFORE_1_0 = HOST.version.startswith("0.")


def start(scheduler=AtomScheduler, inline=False, overrides=(), **settings):
    scenario = Scenario(**settings)
    engine = SglangEngine(scenario, scheduler, inline, **dict(overrides))
    return engine, Clients(engine, scenario.windows)


def fed(engine, job):
    return [step[rid(job)] for step in engine.worker.steps if rid(job) in step]


def chunks(engine, job):
    return [len(tokens) for tokens in fed(engine, job)]


def request(engine, job):
    (found,) = (req for req in engine.scheduler.collect_inflight_reqs() if req.rid == rid(job))
    return found


def all_complete(clients):
    return clients.received == clients.expected and not clients.errors


def counters(engine):
    return engine.scheduler.ledger.counters


def retract_now(engine, clients):
    engine.retract_every = 1
    clients.step()
    engine.retract_every = None


def take_for_middle_chunk(batch, req, is_middle):
    if BEFORE_1_0:
        req.inflight_middle_chunks = int(is_middle)
    else:
        batch.chunked_req = req if is_middle else None


class Forgetful(host.Scheduler):
    """Leaves no slot for the first token of a prompt that hits the cache and ends in one chunk."""

    def run_batch(self, batch):
        if batch.forward_mode.is_extend() and batch.prefix_lens[0] and batch.extend_lens[0] < 16:
            take_for_middle_chunk(batch, batch.reqs[0], True)
        return super().run_batch(batch)


class OursOverForgetful(AtomScheduler, Forgetful):
    pass


def resend_long_prompt(scheduler):
    engine, clients = start(scheduler, max_length=34_000, kv_tokens=34_016, step_tokens=16_384)
    first = clients.add(Job("first", prompt(33_588), 3))
    clients.drain()
    again = clients.add(Job("again", first.prompt, 3))
    clients.drain()
    assert chunks(engine, first) == [16_384, 16_384, 820, 1, 1]
    assert fed(engine, again) == [first.prompt[-4:], *([token] for token in first.expected()[:2])]
    assert all_complete(clients)
    return engine


def test_long_prompt_sent_again_needs_no_back_fill():
    assert counters(resend_long_prompt(AtomScheduler)) == Counters()


def test_withheld_reservation_is_back_filled():
    assert counters(resend_long_prompt(OursOverForgetful)) == Counters(placeholders_backfilled=1)


def test_withheld_reservation_loses_the_first_token_without_the_ledger():
    with pytest.raises(Violation, match="wrong tokens for again" if BEFORE_1_0 else "never ended"):
        resend_long_prompt(Forgetful)


class DeliversMiddleChunks(host.Scheduler):
    """Takes the token sampled after a middle chunk for the request's first."""

    def run_batch(self, batch):
        if self.chunked_req is not None:
            take_for_middle_chunk(batch, self.chunked_req, False)
        return super().run_batch(batch)


class OursOverDeliversMiddleChunks(AtomScheduler, DeliversMiddleChunks):
    pass


def prefill_in_chunks(scheduler, depth):
    engine, clients = start(scheduler, step_tokens=32, steps_in_flight=depth)
    job = clients.add(Job("chunked", prompt(100), 4))
    clients.drain()
    assert chunks(engine, job)[:4] == [32, 32, 32, 4] and all_complete(clients)
    return engine


@pytest.mark.parametrize("depth", [1, 2])
def test_a_middle_chunk_that_the_host_would_deliver_is_dropped(depth):
    assert counters(prefill_in_chunks(OursOverDeliversMiddleChunks, depth)) == Counters()
    with pytest.raises(Violation, match="wrong tokens for chunked"):
        prefill_in_chunks(DeliversMiddleChunks, depth)


class NeverZeroes(host.Scheduler):
    """Retracts a request, and still expects its token in flight. That is SGLang's placeholder."""

    def _add_request_to_queue(self, req, *args, **kwargs):
        super()._add_request_to_queue(req, *args, **kwargs)
        req.is_retracted = False

    def still_in_batch(self, req):  # SGLang 1.0
        return not req.finished()


class OursOverNeverZeroes(AtomScheduler, NeverZeroes):
    pass


def retract_with_a_wrong_token_in_flight(scheduler):
    """The step's KV is freed under it, so nothing says that its token is right."""
    engine, clients = start(scheduler)
    clients.add(Job("survivor", prompt(10), 30))
    step_until(clients, lambda: len(engine.worker.steps) > 4)
    job = clients.add(Job("victim", prompt(11), 20))
    step_until(clients, lambda: len(clients.received[job]) > 2)
    healthy = engine.worker.logits
    engine.worker.logits = lambda tokens: healthy([tokens[0], (tokens[1] + 1) % VOCAB])
    clients.step()
    engine.worker.logits = healthy
    retract_now(engine, clients)
    clients.drain()
    assert engine.counts()["preemptions"] == 1 and all_complete(clients)
    return engine


def test_stale_output_that_the_host_would_deliver_is_dropped():
    engine = retract_with_a_wrong_token_in_flight(OursOverNeverZeroes)
    assert counters(engine) == Counters(placeholders_zeroed=1, stale_outputs=1)
    with pytest.raises(Violation, match="wrong tokens for victim"):
        retract_with_a_wrong_token_in_flight(NeverZeroes)


def test_retraction_zeroes_placeholders_and_drops_stale_output_once():
    engine, clients = start(kv_tokens=112, max_length=96, block_size=4)
    clients.add(Job("survivor", prompt(20), 50))
    job = clients.add(Job("victim", prompt(21), 50))
    step_until(clients, lambda: clients.received[job])
    victim, ledger = request(engine, job), engine.scheduler.ledger
    assert ledger.placeholders(victim) == 1

    step_until(clients, lambda: victim.is_retracted)
    assert ledger.placeholders(victim) == 0
    assert len(clients.received[job]) == len(chunks(engine, job)) - 1
    clients.drain()

    assert all_complete(clients) and len(clients.received[job]) == 50
    assert engine.counts()["preemptions"] == 1
    assert ledger.counters == Counters(placeholders_zeroed=1, stale_outputs=1)


@pytest.mark.parametrize("drafts", [0, 3])
def test_no_placeholder_enters_a_recomputed_context(drafts):
    engine, clients = start(drafts=drafts, prefix_caching=False)
    clients.add(Job("survivor", prompt(10), 60))
    step_until(clients, lambda: len(engine.worker.steps) > 4)
    job = clients.add(Job("victim", prompt(11), 40))
    step_until(clients, lambda: len(clients.received[job]) > 2)
    retract_now(engine, clients)
    context, steps_before = job.prompt + clients.received[job], len(fed(engine, job))
    clients.drain()

    assert fed(engine, job)[steps_before] == context
    assert all_complete(clients)
    assert counters(engine) == Counters(placeholders_zeroed=1 + drafts, stale_outputs=1)


def test_middle_chunk_of_a_recompute_emits_nothing():
    engine, clients = start(max_length=512)
    job = clients.add(Job("long", prompt(128), 220))
    step_until(clients, lambda: len(clients.received[job]) == 208)  # One more is in flight.
    steps_before = len(chunks(engine, job))
    engine.reset_cache()
    clients.drain()
    assert chunks(engine, job)[steps_before:][:3] == [256, 81, 1]
    assert all_complete(clients)


def test_same_steps_and_preemptions_as_stock():
    preemptions = 0
    for seed in range(1, 4):
        scenario = Scenario(seed=seed, kv_tokens=320, chunk_tokens=64)
        engines = (SglangEngine(scenario, each) for each in (STOCK, AtomScheduler))
        stock, ours = (simulate(engine, scenario, aborts=False) for engine in engines)
        assert (ours["steps"], ours["preemptions"]) == (stock["steps"], stock["preemptions"])
        preemptions += ours["preemptions"]
    assert preemptions > 10


def test_request_preempted_for_priority_resumes_on_written_kv():
    engine, clients = start(priorities=True, kv_tokens=416, max_length=384, max_running=2)
    clients.add(Job("short", prompt(1), 30, priority=5))
    victim = clients.add(Job("victim", prompt(320), 8, priority=9))
    step_until(clients, lambda: sum(chunks(engine, victim)) >= 320)
    clients.add(Job("urgent", prompt(160), 8, priority=0))
    clients.drain()
    clients.add(Job("later", victim.prompt, 8))
    clients.drain()
    assert engine.counts()["preemptions"] > 0 and all_complete(clients)


PENALTIES = {
    "frequency": {"frequency_penalty": 0.3},
    "presence": {"presence_penalty": 0.7},
    "repetition": {"repetition_penalty": 1.3},
    "all": {"frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.3},
    "min_tokens": {"min_new_tokens": 20},
}
FAVOURITES = 24  # Only these tokens have a chance, so that they repeat.


def close_logits(state):
    logits = torch.full([VOCAB], -100.0)
    logits[:FAVOURITES] = 2 + torch.rand(FAVOURITES, generator=torch.Generator().manual_seed(state))
    logits[0] += 0.5  # the stop token, where there is one
    return logits


def penalised_sequentially(job, penalty):
    tokens = []
    while len(tokens) < job.max_tokens and job.stop_token not in tokens:
        logits = close_logits(continuation(job.prompt + tokens, 1)[0])
        for token, times in Counter(tokens).items():
            logits[token] -= times * penalty.get("frequency_penalty", 0)
            logits[token] -= penalty.get("presence_penalty", 0)
            logits[token] /= penalty.get("repetition_penalty", 1)
        if len(tokens) < penalty.get("min_new_tokens", 0):
            logits[job.stop_token] = -torch.inf
        tokens.append(int(logits.argmax()))
    return tokens


def penalties_are_right(scheduler, penalty, retract_every=None, **settings):
    engine, _ = start(scheduler, **settings)
    engine.worker.logits = lambda states: torch.stack([close_logits(each) for each in states])
    engine.retract_every = retract_every
    # SGLang wants a tokenizer for min_new_tokens, if only to ask it for stop tokens.
    engine.scheduler.tokenizer = SimpleNamespace(eos_token_id=None, additional_stop_token_ids=None)
    stop = 0 if "min_new_tokens" in penalty else None
    # The first has no penalty, and the batch that it starts must still take in those that do.
    wanted = {Job("plain", prompt(7), 32): {}}
    wanted |= {Job(f"job-{n}", [*prompt(9, n), n], 32, stop_token=stop): penalty for n in range(4)}
    received, pending = {job.id: [] for job in wanted}, list(wanted)
    while pending or engine.busy():
        if pending:
            engine.add(pending[0], **wanted[pending.pop(0)])
        for output in engine.step():
            received[output.id] += output.tokens
    assert not engine.leaks()
    assert (engine.counts()["preemptions"] > 3) == bool(retract_every)
    return received == {job.id: penalised_sequentially(job, each) for job, each in wanted.items()}


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("retract_every", [None, 5])
@pytest.mark.parametrize("depth", [1, 2])
def test_neither_overlap_nor_retraction_changes_a_penalty(kind, retract_every, depth):
    assert penalties_are_right(AtomScheduler, PENALTIES[kind], retract_every, steps_in_flight=depth)


@pytest.mark.parametrize(
    "settings",
    [{"inline": True}, {"chunk_tokens": 16}, {"overrides": {"enable_mixed_chunk": True}}],
    ids=["inline", "chunked", "mixed"],
)
def test_penalties_are_right_in_every_kind_of_batch(settings):
    assert penalties_are_right(AtomScheduler, PENALTIES["all"], 5, **settings)


@pytest.mark.parametrize("kind", ["frequency", "presence", "repetition"])
def test_stock_penalties_lag_under_overlap_before_1_0(kind):
    assert penalties_are_right(STOCK, PENALTIES[kind], steps_in_flight=1)
    assert penalties_are_right(STOCK, PENALTIES[kind], steps_in_flight=2) != BEFORE_1_0


@pytest.mark.parametrize("kind", ["frequency", "presence", "repetition", "min_tokens"])
def test_stock_loses_penalties_at_retraction_before_1_0(kind):
    assert penalties_are_right(STOCK, PENALTIES[kind], 5, steps_in_flight=1) != BEFORE_1_0


def prompt_logprobs_beside_a_retraction(scheduler):
    """Each prompt token's logprob is minus its id, so it shows whose it is."""
    engine, _ = start(scheduler)
    forward = engine.worker.forward

    def with_logprobs(batch, **_):
        output = forward(batch)
        if batch.forward_mode.is_extend():
            output.logits_output.input_token_logprobs = -batch.input_ids.roll(-1).float()
        return output

    engine.worker.runner.forward = with_logprobs
    jobs = [Job("victim", prompt(12), 4), Job("beside", prompt(8), 4)]
    for job in jobs:
        engine.add(job, logprobs_from=0)
    engine.step()
    victim, beside = (request(engine, job) for job in jobs)
    engine.retract_every = 1
    engine.step()
    assert victim.is_retracted
    return [-logprob for logprob in beside.logprob.input_token_logprobs_val[1:]] == prompt(8)[1:]


def test_retraction_does_not_shift_prompt_logprobs():
    assert prompt_logprobs_beside_a_retraction(AtomScheduler)
    assert prompt_logprobs_beside_a_retraction(STOCK) != BEFORE_1_0


def abort_in_flight(scheduler, steps, **settings):
    engine, clients = start(scheduler, step_tokens=64, **settings)
    job = clients.add(Job("aborted", prompt(100), 9))
    step_until(clients, lambda: len(chunks(engine, job)) == steps)
    assert chunks(engine, job) == [64, 36, 1, 1][:steps]
    clients.abort(job)
    clients.drain()
    return engine, clients.received[job]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("steps, delivered", [(1, 0), (2, 0), (4, 2)])
def test_abort_leaks_no_token(steps, delivered, inline):
    engine, received = abort_in_flight(AtomScheduler, steps, inline=inline)
    assert len(received) == delivered
    assert counters(engine) == Counters()


def test_stock_leaks_a_token_after_an_abort_during_the_last_chunk():
    with pytest.raises(Violation, match="arrived after its request had ended"):
        abort_in_flight(STOCK, steps=2)


def test_old_output_does_not_land_on_a_reused_id():
    engine, clients = start()
    old = clients.add(Job("reused", prompt(10), 30))
    step_until(clients, lambda: len(clients.received[old]) == 3)
    clients.abort(old)
    step_until(clients, lambda: engine.id_is_free(old.id))  # The front end insists on that.
    assert engine.scheduler.ledger.steps_in_flight == 1
    new = clients.add(Job("reused", prompt(11), 5))
    clients.drain()
    assert len(clients.received[old]) == 3 and clients.received[new] == new.expected()


@pytest.mark.parametrize("depth", [1, 2])
def test_cache_reset_loses_no_token(depth):
    engine, clients = start(steps_in_flight=depth)
    jobs = [clients.add(Job(f"job-{n}", prompt(20, n), 12)) for n in range(3)]
    step_until(clients, lambda: len(clients.received[jobs[0]]) == 5)
    steps_before = len(chunks(engine, jobs[0]))
    engine.reset_cache()
    clients.drain()
    # SGLang lands what is in flight before it pauses, so nothing is dropped.
    assert chunks(engine, jobs[0])[steps_before] == 20 + 5 + depth - 1
    assert all_complete(clients) and engine.counts()["preemptions"] == 3
    assert counters(engine) == Counters()


@pytest.mark.parametrize("depth", [1, 2])
def test_speculation_changes_no_token_and_passes_no_stop(depth):
    engine, clients = start(drafts=3, steps_in_flight=depth)
    long = clients.add(Job("long", prompt(10), 60))
    for n in range(8):
        stop = continuation(prompt(10, n), 4 + n)[-1]
        clients.add(Job(f"stops-{n}", prompt(10, n), 40, stop_token=stop))
        clients.step()  # Its prefill makes the others miss a step.
        clients.step()
    clients.drain()
    assert all_complete(clients) and 15 < len(chunks(engine, long)) < 45
    assert counters(engine) == Counters()


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("delivered", [0, 3])
def test_nan_logits_fail_their_request_alone(delivered, depth):
    engine, clients = start(steps_in_flight=depth)
    jobs = [clients.add(Job(name, prompt(40, name), 8)) for name in ("left", "broken", "right")]
    healthy = engine.worker.logits

    def logits(tokens):
        rows = healthy(tokens)
        if len(engine.worker.steps) == delivered + 1:
            rows[list(engine.worker.steps[-1]).index(rid(jobs[1])), 5] = torch.nan
        return rows

    engine.worker.logits = logits
    clients.drain()
    assert clients.errors == {jobs[1]: "atom: request failed: NaN logits"}
    assert [len(clients.received[job]) for job in jobs] == [8, delivered, 8]
    assert counters(engine) == Counters(requests_failed=1)

    # Nothing that the failing step computed is kept as a prefix.
    again = clients.add(Job("again", jobs[1].prompt, 8))
    clients.drain()
    assert chunks(engine, again)[0] == (8 if delivered else 40)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_request_that_allows_no_token_ends_alone_under_the_stock_sampler(depth):
    engine, clients = start(steps_in_flight=depth)
    fine = clients.add(Job("fine", prompt(10), 8))
    bans = dict.fromkeys(map(str, range(VOCAB)), -torch.inf)
    engine.add(Job("cornered", prompt(11), 8), logit_bias=bans, frequency_penalty=0.5)
    outputs = [output for _ in range(12) for output in engine.step()]
    assert [each for each in outputs if each.id == "cornered"] == [
        Output("cornered", [], True, NONE_ALLOWED.reason)
    ]
    tokens = [token for each in outputs if each.id == "fine" for token in each.tokens]
    assert tokens == fine.expected() and not engine.leaks()
    assert counters(engine) == Counters()


def test_broken_bookkeeping_fails_its_request_alone():
    engine, clients = start()
    jobs = [clients.add(Job(name, prompt(10, name), 8)) for name in ("broken", "fine")]
    step_until(clients, lambda: len(clients.received[jobs[0]]) == 2)
    lost_step = object()
    engine.scheduler.ledger.reserve(lost_step, request(engine, jobs[0]), 1)
    step_until(clients, lambda: clients.errors)
    engine.scheduler.ledger.settle(lost_step, lambda _: [0])
    clients.drain()
    assert clients.errors == {jobs[0]: "atom: request failed: its steps landed out of order"}
    assert [len(clients.received[job]) for job in jobs] == [3, 8]
    assert counters(engine) == Counters(requests_failed=1)


def test_mixed_decode_rows_do_not_starve_a_chunked_prompt():
    scenario = Scenario.from_seed(981247366)
    engine = SglangEngine(scenario)
    assert engine.scheduler.is_mixed_chunk
    assert simulate(engine, scenario)["requests_failed"] == 0
    if not BEFORE_1_0:  # which has no such defect
        return

    unguarded = SglangEngine(scenario)
    unguarded.scheduler._has_room_to_mix = lambda decoding: True
    with pytest.raises(RuntimeError, match="Out of memory"):
        simulate(unguarded, scenario)


def test_oversized_request_fails_alone():
    _, clients = start(kv_tokens=128)
    huge, fine = clients.add(Job("huge", prompt(200), 4)), clients.add(Job("fine", prompt(9), 4))
    clients.drain()
    assert list(clients.errors) == [huge] and "exceeds" in clients.errors[huge]
    assert (clients.received[huge], clients.received[fine]) == ([], fine.expected())


def test_cache_hit_equals_miss():
    engine, clients = start()
    for name, computed in (("miss", 100), ("hit", 4)):
        job = clients.add(Job(name, prompt(100), 10))
        clients.drain()
        assert chunks(engine, job)[0] == computed
    assert all_complete(clients)


@pytest.mark.parametrize("inline, computed", [(True, 1), (False, 2)])
def test_first_token_does_not_wait_behind_an_inline_step(inline, computed):
    engine, clients = start(inline=inline)
    sender, steps_at_send = engine.scheduler.ipc_channels.send_to_detokenizer, []
    send = sender.send_output

    def record(message):
        if message.rids:
            steps_at_send.append(len(engine.worker.steps))
        send(message)

    sender.send_output = record
    clients.add(Job("hurried", prompt(10), 4))
    clients.drain()
    assert steps_at_send == [computed, 3, 4, 4] and all_complete(clients)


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
    sender, steps_at_end = engine.scheduler.ipc_channels.send_to_detokenizer, []
    send = sender.send_output

    def record(message):
        if any(message.finished_reasons):
            steps_at_end.append(len(chunks(engine, long)))
        send(message)

    sender.send_output = record
    clients.drain()
    assert steps_at_end == [short.max_tokens + waited, 20] and all_complete(clients)


def test_plain_decode_steps_cost_the_ledger_nothing_for_each_request():
    engine, clients = start()
    jobs = [clients.add(Job(f"{n}", prompt(10 + n), 40)) for n in range(4)]
    step_until(clients, lambda: len(clients.received[jobs[-1]]) == 5)
    ledger = engine.scheduler.ledger
    with mock.patch.object(ledger, "reserve", wraps=ledger.reserve) as reserve:
        step_until(clients, lambda: len(clients.received[jobs[-1]]) == 30)
    assert not reserve.called
    clients.drain()
    assert all_complete(clients)


def test_pulse_stops_when_requests_wait_and_nothing_runs(monkeypatch):
    monkeypatch.setenv("ATOM_STALL_TIMEOUT", "1e-9")
    engine, _ = start()

    def pulses():
        engine.scheduler.turn()
        return sum(not message.rids for message in engine.messages())

    assert pulses() == 1  # idle
    engine.add(Job("stuck", prompt(10), 4))
    engine.scheduler._should_defer_prefill = lambda _: True
    assert [pulses() for _ in range(3)] == [0, 0, 0]
    del engine.scheduler._should_defer_prefill
    assert [pulses() for _ in range(3)] == [0, 1, 1]  # one for each step that lands
