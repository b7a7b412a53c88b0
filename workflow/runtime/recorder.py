"""Records the calls of one attempt. A call is reused from an earlier attempt, or reserved, made and settled."""

import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from workflow.caching import cached_property
from workflow.calls.errors import CallFailed, ModelUnavailable, raised
from workflow.calls.model_call import PreparedCall, Prompt
from workflow.calls.models import Model
from workflow.config import config
from workflow.definition.attachments import as_recorded_now
from workflow.definition.graph import NodeKind
from workflow.definition.limits import Limit
from workflow.definition.state import ReadTracker
from workflow.definition.values import Budget
from workflow.errors import Deferred, Fatal, LeaseRevoked, NotPerformed, OverBudget, is_failure, leaves
from workflow.machine import budgets, limits
from workflow.machine.attempts import owner
from workflow.machine.budgets import MODEL, CallRequest, CallResult, Reserved
from workflow.machine.enums import CallStatus
from workflow.machine.outages import Outages, probe_interval
from workflow.machine.reasons import Code, code_of, joined, read
from workflow.machine.state import CallRecord, Need, StepRecord, ThreadState
from workflow.machine.steps import Failed, Fault, Job
from workflow.machine.wording import for_node
from workflow.runtime import failpoints
from workflow.runtime.store import Store
from workflow.runtime.streaming import TextStream

T = TypeVar("T")

Substitute = Callable[[Prompt, Model], tuple[Prompt, Model]]
Send = Callable[[PreparedCall[Any]], CallResult]
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 1.0
_REPEATS: dict[str, Code] = {
    CallStatus.FAILED: Code.REPEATS_FAILED,
    CallStatus.LOST: Code.REPEATS_LOST,
    CallStatus.REJECTED: Code.REPEATS_REJECTED,
}


class _Asked(NamedTuple):
    """What makes two requests the same. Two tools can have one name, so a tool's code counts too."""

    body: bytes
    tool_source: str

    @classmethod
    def of(cls, call: CallRequest | CallRecord, body: bytes) -> Self:
        return cls(body, "" if call.kind == MODEL else call.source_digest)


class _Made(NamedTuple):
    option: int
    number: int  # of the call
    passed_over: str  # the stored reason why no earlier option was used
    body: bytes


class Recorder:
    def __init__(
        self, store: Store, job: Job, send: Send, substitute: Substitute = lambda prompt, model: (prompt, model)
    ) -> None:
        self.store, self.job, self.send, self.substitute = store, job, send, substitute
        self.remaining: Budget = job.remaining
        self.last_model_call: int | None = None
        self.tracker = ReadTracker()  # what the running function has read
        self.approved: Collection[str] = ()  # the fields that the node's approval covers
        self.used_a_tool = False  # a tool ran, and did not raise NotPerformed
        self.last_tool_error: BaseException | None = None
        self.deferral: Failed | None = None  # once set, it is the attempt's result, whatever the node does next
        self._asked_to_wait: dict[str, float] = {}  # the endpoints that refused a call, and their `Retry-After`
        self.limit_keys: Callable[[Collection[Limit]], dict[str, str]] = lambda limits: {}
        self._tickets: dict[int, str] = {}  # by number, of the open calls that hold permits
        self._ticket_numbers = count(1)
        self._has_sunk_cost = False  # for a failed call or a charge, which a new step cannot reuse
        self._replaced: list[CallRecord] = []  # calls of earlier attempts, in whose place it seems to have made others
        self._has_paid = False
        self._reused: set[int] = set()  # the numbers of earlier steps' calls
        self._model_notes: list[str] = []
        self._made = 0
        self._seen: defaultdict[_Asked, int] = defaultdict(int)
        self._lock = threading.Lock()

    def call(self, options: Sequence[PreparedCall[T]], text: TextStream | None = None) -> T:
        """Make the first of `options` that is affordable and available, unless an earlier attempt made any of them."""
        if self.deferral:
            raise Deferred
        if self.job.node.is_effect:
            # Any other node can still be failed when it returns. An effect's call cannot be taken back.
            self.tracker.check(but={*self.job.node.writes} - {*self.approved})
        numbered = self._number([option.request for option in options])
        if reusable := self._reusable(numbered):
            index, original = reusable
            self._reused.add(original.number)
            request, body = options[index].request, self.store.blob(original.reply_ref or "")
            number = self._as_owner(lambda state, step: budgets.reuse(state, step, request, original))
            why_this_model = Code.CHOSEN_EARLIER() if index else ""
        else:
            index, number, why_this_model, body = self._make_one_of(options, numbered, text)
        if text:
            text.finish(number, body)
        if why_this_model:
            self._model_notes.append(Code.OTHER_MODEL(options[index].request.model, read(why_this_model)))
        if options[index].request.kind == MODEL:
            self.last_model_call = number
        return options[index].read(body)

    def charge(self, request: CallRequest, spent: CallResult) -> None:
        """Record a call that was made some other way, even if the attempt has lost its visit."""
        if self.job.node.kind == NodeKind.PURE:
            raise Fatal(f"{self.job.node.name} is pure, so it may make no calls; declare it with `flow.recorded`")

        def charge(state: ThreadState) -> tuple[str | None, Budget]:
            return budgets.charge(state, self.job.step or 0, request, spent), budgets.remaining(state)

        refusal, self.remaining = self.store.change(charge)
        if spent.cost_nanos != 0:
            self._has_paid = self._has_sunk_cost = True
        if refusal and not self.job.node.is_effect:
            raise OverBudget(for_node(refusal))

    @property
    def may_defer(self) -> bool:
        """An effect is never stopped halfway, since that would make its outcome unknown."""
        return not self.job.node.is_effect

    def defer(self, reason: str, *, seconds: float = 0, needs: Sequence[Need] = ()) -> NoReturn:
        """Give up the worker, and start this attempt again after `seconds`."""
        self.deferral = self.deferral or Failed(Fault.DEFERRED, reason, retry_after=seconds, needs=tuple(needs))
        raise Deferred

    def deferral_for(self, error: BaseException) -> Failed | None:
        """The attempt's result, if its node ended with nothing but the errors of paused models, and may wait."""
        waits = [leaf.waits_for if isinstance(leaf, ModelUnavailable) else () for leaf in leaves(error)]
        if not all(waits) or self.job.node.kind == NodeKind.NON_IDEMPOTENT or self._has_paid_again():
            return None
        endpoints, seconds = waits[0], 0.0
        if self._asked_to_wait:
            # The ceiling also applies to each visit, since a provider may refuse one request and answer all others.
            refused_for = self.job.state.visit.refused_seconds
            if refused_for >= config().max_outage_seconds:
                return None
            asked = min(self._asked_to_wait.get(endpoint, 0) for endpoint in endpoints)
            seconds = min(max(probe_interval(refused_for), asked), config().max_outage_seconds - refused_for)
        return Failed(Fault.DEFERRED, Code.AWAITS_MODEL(endpoints[0]), retry_after=seconds, waits_for=endpoints)

    def _has_paid_again(self) -> bool:
        """Whether starting again after a wait cost money. Such a step spends an attempt, so its cost has a bound."""
        unused = (call for call in self._earlier.values() if call.number not in self._reused)
        return self._has_paid and self.job.state.visit.deferrals > 0 and any(call.cost_nanos != 0 for call in unused)

    def with_model_notes(self, *reasons: str) -> str:
        """The reason to store on the next edge: these, and why any fallback model was used."""
        if not self._model_notes:
            return joined(*reasons)
        return Code.OTHER_MODELS(*map(read, [*reasons, *self._model_notes]))

    def _number(self, requests: list[CallRequest]) -> list[tuple[CallRequest, int]]:
        node, size_limit = self.job.node, config().max_value_bytes
        if node.kind == NodeKind.PURE:
            raise Fatal(f"{node.name} is pure, so it may make no calls; declare it with `flow.recorded`")
        if any(len(request.body) > size_limit for request in requests):
            raise Fatal(f"the request for {requests[0].name} is over the limit of {size_limit:,} bytes")
        with self._lock:
            self._made += 1
            if self._made > node.limits.max_calls:
                raise Fatal(f"{node.name} reached its cap of {node.limits.max_calls} calls")
            asked = [_Asked.of(request, request.body) for request in requests]
            for each in set(asked):
                self._seen[each] += 1
            return [(request, self._seen[each]) for request, each in zip(requests, asked, strict=True)]

    @cached_property
    def _earlier(self) -> dict[tuple[_Asked, int], CallRecord]:
        """The newest call for each request that earlier attempts made."""
        visit = self.job.state.visit
        calls = self.store.calls_at(self.job.place) if visit.attempts > 1 or visit.deferrals else []
        earlier = (call for call in calls if call.step != self.job.step)
        return {
            (_Asked.of(call, as_recorded_now(self.store.blob(call.request_ref))), call.occurrence): call
            for call in earlier
        }

    def _reusable(self, numbered: list[tuple[CallRequest, int]]) -> tuple[int, CallRecord] | None:
        # When an admin runs an effect again, its calls are made again too.
        if self.job.node.kind == NodeKind.NON_IDEMPOTENT:
            return None
        for index, (request, occurrence) in enumerate(numbered):
            call = self._earlier.get((_Asked.of(request, request.body), occurrence))
            if call is None and request.earlier_body:
                call = self._earlier.get((_Asked.of(request, request.earlier_body), occurrence))
            if call and call.status in (CallStatus.COMPLETED, CallStatus.REUSED):
                return index, call
        return None

    def _make_one_of(
        self, options: Sequence[PreparedCall[Any]], numbered: list[tuple[CallRequest, int]], text: TextStream | None
    ) -> _Made:
        """A model that is in an outage gives way to the next."""
        index, number, passed_over = self._reserve(numbered)
        waits_for: tuple[str, ...] = ()
        while True:
            try:
                with text.of_call(number) if text else nullcontext():
                    body = self._make(options[index], number, is_last=index == len(options) - 1)
                return _Made(index, number, passed_over, body)
            except ModelUnavailable as error:
                if not (error.is_outage and self.store.outages and options[index].request.endpoint):
                    raise
                waits_for = error.waits_for = (*waits_for, *error.waits_for)
                if (reserved := self._reserve_in_place_of(number, numbered[index + 1 :])) is None:
                    raise
            passed_over = joined(passed_over, Code.MODEL_BUSY(options[index].request.model), reserved.passed_over)
            index, number = index + 1 + reserved.option, reserved.number

    def _reserve_in_place_of(self, number: int, numbered: list[tuple[CallRequest, int]]) -> Reserved | None:
        try:
            return self._reserve(numbered, because=Code.REPLACES_CALL(number)) if numbered else None
        except OverBudget:
            return None  # the model that is busy does fit the budget, so the node waits for it

    def _reserve(self, numbered: list[tuple[CallRequest, int]], *, because: str = "") -> Reserved:
        because, pause = because or self._why_repeated(numbered), FIRST_PAUSE_SECONDS
        needs = [self._needs_of(request) for request, _ in numbered]
        ticket = f"{self.job.holder}/{next(self._ticket_numbers)}"

        def reserve(state: ThreadState, step: StepRecord) -> tuple[Reserved | None, dict[int, str]]:
            full: dict[int, str] = {}  # by option, the limit that has no room

            def admit(option: int) -> bool:
                if needs[option] and (name := limits.take_for_call(state, self.job, ticket, needs[option])):
                    full[option] = name
                return not full

            return budgets.reserve(state, step, numbered, because=because, admit=admit), full

        while True:
            reserved, full = self._as_owner(reserve)
            if reserved:
                break
            if full and self.may_defer and (self.deferral or not self._would_pay_again):
                [(option, name)] = full.items()
                self.defer(Code.AWAITS_LIMIT(name), needs=needs[option])
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)
        if needs[reserved.option]:
            self._tickets[reserved.number] = ticket
        if because and code_of(because) == Code.REQUEST_DIFFERS:
            self._replaced += self._unmatched(numbered)[:1]
        return reserved

    @property
    def _would_pay_again(self) -> bool:
        """Whether it made a call that a new step could not reuse. Concurrent calls may just come in another order."""
        unmatched = (call for (asked, n), call in self._earlier.items() if self._seen[asked] < n)
        return self._has_sunk_cost or any(call in self._replaced for call in unmatched)

    def _needs_of(self, request: CallRequest) -> list[Need]:
        if not request.limits:
            return []
        if both := {limit.name for limit in request.limits} & {limit.name for limit in self.job.node.limits.shared}:
            # The call could wait for ever for the permit that its own node holds.
            raise Fatal(f"the limit {min(both)} is on both {self.job.node.name} and its model; keep one of the two")
        return limits.needs_of((limit.spec for limit in request.limits), self.limit_keys(request.limits))

    def _why_repeated(self, numbered: list[tuple[CallRequest, int]]) -> str:
        """Why a call that an earlier attempt also made is paid for again. Empty for a new one."""
        for request, occurrence in numbered:
            if call := self._earlier.get((_Asked.of(request, request.body), occurrence)):
                completed = Code.REPEATS_POSTPONED if self.job.state.visit.postponements else Code.REPEATS_FOR_ADMIN
                return _REPEATS.get(call.status, completed)(call.number)
        unmatched = self._unmatched(numbered)
        return Code.REQUEST_DIFFERS(unmatched[0].number) if unmatched else ""

    def _unmatched(self, numbered: list[tuple[CallRequest, int]]) -> list[CallRecord]:
        """Earlier attempts' calls of these names, which this attempt has not made so far."""
        names = {request.name for request, _ in numbered}
        return [call for (asked, n), call in self._earlier.items() if call.name in names and self._seen[asked] < n]

    def _make(self, call: PreparedCall[Any], number: int, *, is_last: bool) -> bytes:
        error: BaseException | None = None
        outages = self.store.outages if call.request.endpoint else None
        try:
            reply = self._send_unless_paused(call, outages, is_last=is_last) if outages else self.send(call)
        except CallFailed as failure:
            reply, error = failure.reply, failure.error
        except BaseException as other:
            # Such as CancelledError. A call's own Exception arrives as CallFailed, so any other is re-raised.
            if isinstance(other, Exception) or not is_failure(other):
                raise
            reply, error = raised(other, cost_nanos=call.request.worst_nanos).reply, other
        finally:
            if call.request.kind != MODEL:
                self.last_tool_error = error
                if not isinstance(error, NotPerformed):
                    self.used_a_tool = True
        failpoints.reach(failpoints.Point.AFTER_CALL, self.job)

        def settle(state: ThreadState) -> Budget:
            if number in self._tickets:
                limits.release(state, self.job.holder, ticket_name=self._tickets[number])
            budgets.settle(state, number, reply)
            return budgets.remaining(state)

        self.remaining = self.store.change(settle)
        self._has_paid |= reply.cost_nanos != 0
        if error:
            self._has_sunk_cost |= call.request.kind != MODEL or reply.cost_nanos != 0
            self.last_model_call = None  # so that an earlier reply is not rejected for this failure
            raise error
        return reply.body or b""

    def _send_unless_paused(self, call: PreparedCall[Any], outages: Outages, *, is_last: bool) -> CallResult:
        endpoint = call.request.endpoint
        # A non-idempotent node cannot be run again later, so its last option is always tried.
        must_send = is_last and self.job.node.kind == NodeKind.NON_IDEMPOTENT
        if not must_send and not outages.admit(endpoint):
            raise _not_sent(endpoint)
        sent_at = time.monotonic()
        try:
            reply = self.send(call)
        except CallFailed as failure:
            error, reason = failure.error, failure.reply.reason
            if isinstance(error, ModelUnavailable):
                if error.is_outage and outages.refused(endpoint, reason, retry_after=error.seconds):
                    error.waits_for, self._asked_to_wait[endpoint] = (endpoint,), error.seconds
            elif code_of(reason) != Code.NOT_SENT:
                outages.answered(endpoint, took=time.monotonic() - sent_at)
            raise
        outages.answered(endpoint, took=time.monotonic() - sent_at)
        return reply

    def _as_owner(self, rule: Callable[[ThreadState, StepRecord], T]) -> T:
        def checked(state: ThreadState) -> T:
            if (branch := owner(state, self.job)) is None:
                raise LeaseRevoked
            return rule(state, state.current_step(branch))

        return self.store.change(checked)


def _not_sent(endpoint: str) -> CallFailed:
    error = ModelUnavailable(f"calls to {endpoint} are paused, because it is busy or unreachable", seconds=0)
    error.is_outage, error.waits_for = True, (endpoint,)
    return CallFailed(CallResult(status=CallStatus.FAILED, reason=Code.MODEL_PAUSED(), error=str(error)), error)
