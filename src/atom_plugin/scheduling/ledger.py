"""The record of which steps in flight owe tokens to which requests.

With async scheduling a step is planned before the tokens of the step before it exist, so the
scheduler reserves placeholders for them. The ledger ties each placeholder to one step and one
request, and rules on every output before the host sees it. Steps and requests are the host's own
objects, told apart by identity: an id string can be reused while its old step is in flight.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from atom_plugin.scheduling.counters import Counters

NAN_TOKEN = -2
"""What a sampler returns for a row whose logits hold NaN or +inf."""
NONE_ALLOWED_TOKEN = -3
"""What a sampler returns for a row in which the request's own constraints rule out every token."""

R = TypeVar("R")


class Action(Enum):
    DELIVER = auto()
    BACKFILL = auto()  # add `Ruling.missing` placeholders, then deliver
    DROP = auto()
    FAIL = auto()  # end this request alone with `Ruling.reason`, and free its KV


@dataclass(frozen=True, slots=True)
class Ruling:
    action: Action
    missing: int = 0
    reason: str = ""
    bad_request: bool = False  # The failure is the client's fault, and the request's KV is sound.


DELIVER = Ruling(Action.DELIVER)
DROP = Ruling(Action.DROP)
DROP_MIDDLE_CHUNK = Ruling(Action.DROP, reason="a middle prefill chunk")
NONE_ALLOWED = Ruling(
    Action.FAIL,
    reason="no token is allowed: the request's constraints (allowed_token_ids, logit_bias,"
    " bad_words, min_tokens with stop_token_ids, a grammar) together rule out every one",
    bad_request=True,
)


@dataclass(slots=True)
class _Account:
    placeholders: int = 0
    dispatched: int = 0  # steps that this request has been put in
    landed: int = 0  # how many of those have been settled
    epoch: int = 0  # advanced by each preemption
    oldest_deliverable_epoch: int = 0
    closed: bool = False


# A request's part in one step: (request, account, epoch, turn, max_sampled, reserved).
# A plain tuple, since every request makes one in every step.
_Claim = tuple[R, _Account, int, int, int, int]


class Ledger(Generic[R]):
    def __init__(self) -> None:
        self.counters = Counters()
        # Each entry holds on to its key object, so that the id is not recycled meanwhile.
        self._accounts: dict[int, tuple[R, _Account]] = {}
        self._steps: dict[int, tuple[object, list[_Claim[R]]]] = {}
        # The newest steps, whose claims are not in the accounts yet. Most never need to be: a
        # decode step that lands in order, with nothing in between, leaves each as it found it.
        self._unwritten: deque[tuple[object, list[R]]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps) + len(self._unwritten)

    @property
    def open_requests(self) -> int:
        self._write_claims()
        return len(self._accounts)

    def placeholders(self, request: R) -> int:
        self._write_claims()
        entry = self._accounts.get(id(request))
        return entry[1].placeholders if entry else 0

    def reserve(
        self, step: object, request: R, max_sampled: int, host_count: int | None = None
    ) -> None:
        """Record that `step` runs `request` and may sample up to `max_sampled` tokens for it.

        A middle prefill chunk samples none. A host that counts placeholders itself passes
        its count, this step included, as `host_count`; `settle` deals with any disagreement.
        """
        if self._unwritten:
            self._write_claims()
        entry = self._accounts.get(id(request))
        if entry is None:
            entry = self._accounts[id(request)] = (request, _Account())
        record = self._steps.get(id(step))
        if record is None:
            record = self._steps[id(step)] = (step, [])

        account = entry[1]
        reserved = max_sampled if host_count is None else host_count - account.placeholders
        account.placeholders += reserved
        account.dispatched += 1
        # A resumed request samples again whatever has not landed yet.
        account.oldest_deliverable_epoch = account.epoch
        record[1].append(
            (request, account, account.epoch, account.dispatched, max_sampled, reserved)
        )

    def reserve_decode(self, step: object, requests: Sequence[R]) -> None:
        """As `reserve` of one token for each request, which must be all that `step` runs."""
        self._unwritten.append((step, list(requests)))

    def delivers_all(self, step: object, tokens: Sequence[int]) -> bool:
        """Settle `step`, if it is plain that each request is to be delivered its token.

        Otherwise it is left to `settle`.
        """
        if self._steps or not self._unwritten:
            return False
        oldest, requests = self._unwritten[0]
        if oldest is not step or len(tokens) != len(requests) or min(tokens, default=0) < 0:
            return False
        self._unwritten.popleft()
        return True

    def _write_claims(self) -> None:
        if self._unwritten:
            unwritten, self._unwritten = self._unwritten, deque()
            for step, requests in unwritten:
                for request in requests:
                    self.reserve(step, request, 1)

    def settle(
        self, step: object, tokens_of: Callable[[R], Sequence[int]]
    ) -> list[tuple[R, Ruling]]:
        """Rule on each request of `step`, in the order reserved. The host must act on the rulings.

        `tokens_of` is asked only about requests whose output could still be delivered.
        """
        if id(step) not in self._steps:
            self._write_claims()
        _, claims = self._steps.pop(id(step), (step, ()))
        rulings = []
        for request, account, epoch, turn, max_sampled, reserved in claims:
            account.landed += 1
            stale = epoch != account.epoch
            if not stale:
                # This also releases the placeholders of rejected drafts.
                account.placeholders -= reserved
            elif max_sampled:
                self.counters.stale_outputs += 1
            if stale:
                self._write_claims()  # A later step may have resumed the request.

            if account.closed or epoch < account.oldest_deliverable_epoch:
                ruling = DROP
            elif turn != account.landed:
                ruling = self.fail(request, "its steps landed out of order")
            elif not 0 <= reserved <= max_sampled:
                ruling = self.fail(request, f"{reserved} placeholders for {max_sampled} tokens")
            elif not max_sampled:
                ruling = DROP_MIDDLE_CHUNK
            elif not 0 < len(tokens := tokens_of(request)) <= max_sampled:
                ruling = self.fail(request, f"{len(tokens)} tokens from a step owing {max_sampled}")
            elif min(tokens) < 0:
                ruling = self._rule_on_marker(request, tokens)
            elif reserved < max_sampled and not stale:
                self.counters.placeholders_backfilled += max_sampled - reserved
                ruling = Ruling(Action.BACKFILL, missing=max_sampled - reserved)
            else:
                ruling = DELIVER
            rulings.append((request, ruling))
        return rulings

    def _rule_on_marker(self, request: R, tokens: Sequence[int]) -> Ruling:
        if NAN_TOKEN in tokens:
            return self.fail(request, "NaN logits")
        if NONE_ALLOWED_TOKEN in tokens:
            self.forget(request)
            return NONE_ALLOWED
        return self.fail(request, f"invalid token {min(tokens)}")

    def preempt(self, request: R, deliver_in_flight: bool) -> None:
        """Zero the placeholders of `request`, and make its output in flight stale.

        Stale output is dropped, unless `deliver_in_flight` is set and it lands before the request
        is resumed.
        """
        self._write_claims()
        if entry := self._accounts.get(id(request)):
            account = entry[1]
            self.counters.placeholders_zeroed += max(account.placeholders, 0)
            account.placeholders = 0
            account.epoch += 1
            if not deliver_in_flight:
                account.oldest_deliverable_epoch = account.epoch

    def forget(self, request: R) -> None:
        """`request` has finished or was aborted: drop whatever is in flight for it."""
        self._write_claims()
        if entry := self._accounts.pop(id(request), None):
            entry[1].closed = True

    def fail(self, request: R, reason: str) -> Ruling:
        """Forget `request` and count it as failed. The host must end it with the ruling."""
        self.forget(request)
        self.counters.requests_failed += 1
        return Ruling(Action.FAIL, reason=reason)
