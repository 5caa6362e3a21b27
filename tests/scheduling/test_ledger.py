"""The ledger against a naive model of it, and the cases that it exists for."""

import inspect
from dataclasses import dataclass, field

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from atom_plugin.scheduling import ledger as ledger_module
from atom_plugin.scheduling.counters import Counters
from atom_plugin.scheduling.ledger import (
    DELIVER,
    DROP,
    DROP_MIDDLE_CHUNK,
    NAN_TOKEN,
    NONE_ALLOWED,
    NONE_ALLOWED_TOKEN,
    Action,
    Ledger,
    Ruling,
)


@dataclass
class Request:
    """All requests compare equal, as two with one id might: only identity tells them apart."""

    held: int = field(default=0, compare=False)


@dataclass(eq=False)
class Claim:
    request: Request
    max_sampled: int
    reserved: int
    stale: bool = False
    doomed: bool = False


class LedgerMachine(RuleBasedStateMachine):
    """Plays a host. The model marks each claim in flight, where the ledger compares epochs."""

    def __init__(self, ledger_class=Ledger):
        super().__init__()
        self.ledger = ledger_class()
        self.requests = [Request(), Request()]
        self.steps = []
        self.counters = Counters()

    def claims_of(self, request):
        return [claim for step in self.steps for claim in step if claim.request is request]

    def replace(self, request):
        for claim in self.claims_of(request):
            claim.doomed = True
        self.requests = [Request() if each is request else each for each in self.requests]

    @rule(
        plan=st.dictionaries(
            st.integers(0, 1), st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1
        )
    )
    def schedule(self, plan):
        step = []
        for index, (max_sampled, withheld) in plan.items():
            request, reserved = self.requests[index], max(max_sampled - withheld, 0)
            for claim in self.claims_of(request):
                claim.doomed |= claim.stale
            request.held += reserved
            self.ledger.reserve(step, request, max_sampled, request.held)
            step.append(Claim(request, max_sampled, reserved))
        self.steps.append(step)

    @precondition(lambda self: self.steps)
    @rule(
        accepted=st.integers(1, 3),
        token=st.sampled_from([5, 5, 5, 5, NAN_TOKEN, NONE_ALLOWED_TOKEN]),
    )
    def land(self, accepted, token):
        step = self.steps.pop(0)
        tokens = {id(claim.request): [token] * min(accepted, claim.max_sampled) for claim in step}
        rulings = self.ledger.settle(step, lambda request: tokens[id(request)])
        for claim, (request, ruling) in zip(step, rulings, strict=True):
            assert request is claim.request
            missing = claim.max_sampled - claim.reserved
            self.counters.stale_outputs += claim.stale and claim.max_sampled > 0
            if claim.doomed:
                assert ruling == DROP
            elif not claim.max_sampled:
                assert ruling == DROP_MIDDLE_CHUNK
            elif token == NONE_ALLOWED_TOKEN:
                assert ruling == NONE_ALLOWED
                self.replace(request)
            elif token == NAN_TOKEN:
                assert ruling == Ruling(Action.FAIL, reason="NaN logits")
                self.counters.requests_failed += 1
                self.replace(request)
            elif claim.stale:
                assert ruling == DELIVER
            else:
                assert ruling == (Ruling(Action.BACKFILL, missing) if missing else DELIVER)
                self.counters.placeholders_backfilled += missing
                request.held += ruling.missing - claim.max_sampled
        assert self.ledger.settle(step, lambda request: [5]) == []

    @rule(index=st.integers(0, 1), deliver=st.booleans())
    def preempt(self, index, deliver):
        request = self.requests[index]
        self.ledger.preempt(request, deliver_in_flight=deliver)
        self.counters.placeholders_zeroed += request.held
        request.held = 0
        for claim in self.claims_of(request):
            claim.stale = True
            claim.doomed |= not deliver

    @rule(index=st.integers(0, 1))
    def abort(self, index):
        self.ledger.forget(self.requests[index])
        self.replace(self.requests[index])

    @invariant()
    def placeholders_are_those_of_fresh_steps(self):
        for request in self.requests:
            fresh = sum(claim.reserved for claim in self.claims_of(request) if not claim.stale)
            assert self.ledger.placeholders(request) == request.held == fresh

    @invariant()
    def counts_agree(self):
        assert self.ledger.counters == self.counters
        assert self.ledger.steps_in_flight == len(self.steps)
        assert self.ledger.open_requests <= len(self.requests)


def test_ledger_agrees_with_its_model():
    run_state_machine_as_test(LedgerMachine, settings=settings(max_examples=150, deadline=None))


@pytest.mark.parametrize(
    "line, mutation",
    [
        ("elif reserved < max_sampled and not stale:", "elif False:"),
        ("account.placeholders = 0", "pass"),
        ("if not stale:", "if True:"),
        ("entry[1].closed = True", "pass"),
    ],
    ids=["no back-fill", "no zeroing", "stale output lowers the count", "no forgetting"],
)
def test_model_catches_a_broken_ledger(line, mutation):
    _, body = inspect.getsource(ledger_module).split("class Ledger")
    assert body.count(line) == 1
    namespace = dict(vars(ledger_module))
    exec("class Ledger" + body.replace(line, mutation), namespace)
    search = settings(
        derandomize=True, deadline=None, phases=["generate"], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError):
        run_state_machine_as_test(lambda: LedgerMachine(namespace["Ledger"]), settings=search)


@pytest.mark.parametrize(
    "held, tokens, reason",
    [
        (1, [], "0 tokens from a step owing 1"),
        (1, [5, 6], "2 tokens from a step owing 1"),
        (1, [-1], "invalid token -1"),
        (1, [NAN_TOKEN], "NaN logits"),
        (2, [5], "2 placeholders for 1 tokens"),
        (-1, [5], "-1 placeholders for 1 tokens"),
    ],
)
def test_request_beyond_repair_fails_alone(held, tokens, reason):
    ledger, broken, healthy, first, second = Ledger(), Request(), Request(), object(), object()
    ledger.reserve(first, broken, 1, held)
    ledger.reserve(first, healthy, 1)
    ledger.reserve(second, broken, 1)

    rulings = ledger.settle(first, lambda request: tokens if request is broken else [7])

    assert [ruling for _, ruling in rulings] == [Ruling(Action.FAIL, reason=reason), DELIVER]
    assert ledger.settle(second, lambda request: [7]) == [(broken, DROP)]
    assert ledger.counters == Counters(requests_failed=1)
    assert ledger.open_requests == 1


def test_steps_landing_out_of_order_fail_the_request():
    ledger, request, first, second = Ledger(), Request(), object(), object()
    ledger.reserve(first, request, 1)
    ledger.reserve(second, request, 1)
    [(_, ruling)] = ledger.settle(second, lambda request: [7])
    assert ruling == Ruling(Action.FAIL, reason="its steps landed out of order")


_WHO = st.lists(st.integers(0, 2), min_size=1, unique=True)
_EVENT = st.one_of(
    st.tuples(st.sampled_from(["decode", "decode", "prefill", "chunk"]), _WHO),
    st.tuples(st.sampled_from(["preempt", "preempt and deliver", "forget"]), _WHO),
    st.tuples(st.just("land"), st.sampled_from([5, 5, 5, NAN_TOKEN])),
    st.tuples(st.sampled_from(["land", "land", "land the newest"]), st.just(5)),
)


def rulings_of(events, in_bulk):
    ledger, requests, steps, rulings = Ledger(), [Request() for _ in range(3)], [], []
    for kind, detail in [*events, *[("land", 5)] * len(events)]:
        if kind.startswith("land") and steps:
            step = steps.pop(0 if kind == "land" else -1)
            if in_bulk and ledger.delivers_all(step, [detail] * len(step)):
                rulings.append([DELIVER] * len(step))
            else:
                rulings.append([each for _, each in ledger.settle(step, lambda _, t=detail: [t])])
        elif kind in ("decode", "prefill", "chunk"):
            steps.append(step := [requests[index] for index in detail])
            if in_bulk and kind == "decode":
                ledger.reserve_decode(step, step)
            else:
                for request in step:
                    ledger.reserve(step, request, int(kind != "chunk"))
        elif kind == "forget":
            ledger.forget(requests[detail[0]])
        elif kind.startswith("preempt"):
            ledger.preempt(requests[detail[0]], deliver_in_flight=kind != "preempt")
        assert ledger.steps_in_flight == len(steps)
    return rulings, ledger.counters, list(map(ledger.placeholders, requests))


@settings(max_examples=300, deadline=None)
@given(st.lists(_EVENT, max_size=16))
@example([("decode", [0]), ("preempt and deliver", [0]), ("decode", [0])])
def test_decode_steps_in_bulk_get_the_same_rulings(events):
    assert rulings_of(events, in_bulk=True) == rulings_of(events, in_bulk=False)
