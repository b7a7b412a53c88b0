"""A thread's budget, its flow's daily budget, and the calls that spend them.

A call reserves its highest possible cost before it is sent, and settles its real cost afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC
from typing import Any, NamedTuple

from workflow.definition.limits import Limit
from workflow.definition.values import Budget
from workflow.errors import OverBudget
from workflow.machine.blobs import Listed
from workflow.machine.enums import WORKER, Actor, CallStatus, Kind
from workflow.machine.reasons import Code, joined
from workflow.machine.state import CallRecord, DayLimit, DayTotal, SharedBudget, StepRecord, ThreadState
from workflow.machine.steps import audited, restate_step
from workflow.machine.wording import for_node
from workflow.money import from_nanos, usd_text

MODEL, TOOL = "model", "tool"
_UNLIMITED = Budget()


class _Left(NamedTuple):
    """What is left of each limit. None where there is no limit."""

    nanos: int | None
    tokens: int | None
    tool_calls: int | None
    nanos_today: int | None


class _Today(NamedTuple):
    """The least that any daily budget has left."""

    day: str
    unspent_nanos: int
    unreserved_nanos: int


@dataclass(frozen=True, kw_only=True)
class CallRequest:
    kind: str
    name: str
    version: str
    source_digest: str
    body: bytes  # equal bodies are the same request
    earlier_body: bytes = b""  # with version 0.1's lower token limit; a complete reply to it answers this one too
    messages: Listed | None = None  # the body of a request to a model, split at its messages
    model: str = ""
    endpoint: str = ""  # what an outage would pause; none for a tool or a stand-in
    stand_in: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # no floats: it goes into an event
    price: dict[str, Any] | None = None
    worst_nanos: int | None = 0  # None where the price is unknown
    worst_tokens: int = 0
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CallResult:
    status: CallStatus = CallStatus.COMPLETED
    reason: str = ""  # a stored reason
    body: bytes | None = None
    error: str = ""
    answered_by: str = ""
    finish_reason: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    usage: dict[str, int] = field(default_factory=dict)
    cost_nanos: int | None = 0
    estimated: bool = False


class Reserved(NamedTuple):
    option: int
    number: int  # of the call
    passed_over: str  # the stored reason why the options before it did not fit


def remaining(state: ThreadState) -> Budget:
    """What is left if every open call costs as much as it reserved."""
    shared = _shared(state)
    if not shared and {*state.thread.limits, *_daily_budgets(state).values()} == {None}:
        return _UNLIMITED
    after = _left(state, _today(state), shared, reserved=True)
    nanos = min((amount for amount in (after.nanos, after.nanos_today) if amount is not None), default=None)
    return Budget(usd=None if nanos is None else from_nanos(nanos), tokens=after.tokens, tool_calls=after.tool_calls)


def _daily_budgets(state: ThreadState) -> dict[str, int | None]:
    """By flow: a call counts towards the day of its own flow, and of each flow above it."""
    callers = state.days.callers if state.days else {}
    return {**callers, state.thread.flow: state.graph.daily_nanos}


def _today(state: ThreadState) -> _Today | None:
    """It includes this changeset. None where no daily budget applies."""
    budgets = {flow: nanos for flow, nanos in _daily_budgets(state).items() if nanos is not None}
    if not budgets or state.days is None:
        return None
    day = state.now.astimezone(UTC).date().isoformat()
    unspent, unreserved = [], []
    for flow, nanos in budgets.items():
        parts = [state.days.read(flow, day), *_charges(state, flow, day)]
        unspent.append(nanos - sum(part.spent_nanos for part in parts))
        unreserved.append(nanos - _used(parts))
    return _Today(day, max(min(unspent), 0), max(min(unreserved), 0))


def _charges(state: ThreadState, flow: str, day: str) -> list[DayTotal]:
    return [charge for charge in state.changeset.day_charges if (charge.flow, charge.day) == (flow, day)]


def _used(totals: Sequence[DayTotal]) -> int:
    return sum(each.spent_nanos + each.reserved_nanos for each in totals)


def _shared(state: ThreadState) -> list[SharedBudget]:
    return state.shared_budgets.read(lock=False) if state.shared_budgets else []


def _shared_to_reserve_from(state: ThreadState) -> list[SharedBudget]:
    """A child's calls count against the budget of each thread above it."""
    if state.shared_budgets is None:
        return []
    is_locked = state.limiter is not None
    shared = state.shared_budgets.read(lock=is_locked)
    state.changeset.lacks_limiter |= bool(shared) and not is_locked
    return shared


def _left(state: ThreadState, day: _Today | None, shared: Sequence[SharedBudget], *, reserved: bool) -> _Left:
    thread = state.thread
    ceilings = thread.limits
    for limits, spent, held in shared:
        others = spent.plus(held) if reserved else spent
        ceilings = tuple(map(_lower, ceilings, limits, others))
    calls = state.open_calls.values() if reserved and ceilings != (None, None, None) else ()
    used = (
        thread.cost_nanos + sum(call.reserved_nanos or 0 for call in calls),
        thread.input_tokens + thread.output_tokens + sum(call.reserved_tokens for call in calls),
        thread.tool_calls + sum(call.kind == TOOL for call in calls),
        0,
    )
    today = (day.unreserved_nanos if reserved else day.unspent_nanos) if day else None
    pairs = zip((*ceilings, today), used, strict=True)
    return _Left(*(None if ceiling is None else max(ceiling - spent, 0) for ceiling, spent in pairs))


def _lower(own: int | None, shared: int | None, used_by_others: int) -> int | None:
    if shared is None:
        return own
    return shared - used_by_others if own is None else min(own, shared - used_by_others)


def reserve(
    state: ThreadState,
    step: StepRecord,
    options: Sequence[tuple[CallRequest, int]],
    *,
    because: str = "",
    admit: Callable[[int], bool] = lambda option: True,
) -> Reserved | None:
    """Open a call for the first (request, occurrence) that the budget allows. Raises `OverBudget` if none does.

    Returns None if the call would fit without the reservations of other calls, or if `admit` refuses the chosen
    option. The caller waits and tries again.
    """
    may_cost = any(request.worst_nanos != 0 for request, _ in options)
    day = _today(state) if may_cost else None
    shared = _shared_to_reserve_from(state)
    refusals: list[str] = []
    for index, (request, occurrence) in enumerate(options):
        if refusal := _refusal(request, _left(state, day, shared, reserved=False)):
            refusals.append(refusal)
        elif _refusal(request, _left(state, day, shared, reserved=True)) or not admit(index):
            return None
        else:
            request_ref = state.changeset.put_request(request.messages or request.body)
            call = _new_call(state, step, request, occurrence, request_ref)
            call.reserved_nanos, call.reserved_tokens = request.worst_nanos, request.worst_tokens
            call.reason, call.budget_day = joined(*refusals, because), day.day if day else ""
            _reserve_for_day(state, call, +1)
            if day and request.worst_nanos:
                _require_room(state, day.day)
            state.save_call(call)
            return Reserved(index, call.number, joined(*refusals))
    raise OverBudget(for_node(joined(*refusals)))


def reuse(state: ThreadState, step: StepRecord, request: CallRequest, original: CallRecord) -> int:
    call = _new_call(state, step, request, original.occurrence, original.request_ref)
    call.reused_from = original.reused_from or original.number
    call.reply_ref, call.answered_by, call.finish_reason = (
        original.reply_ref,
        original.answered_by,
        original.finish_reason,
    )
    _close(state, call, CallStatus.REUSED, Code.REUSED(), by=WORKER)
    return call.number


def settle(state: ThreadState, number: int, reply: CallResult) -> None:
    call = state.call(number)
    if call.status not in (CallStatus.RUNNING, CallStatus.LOST) or state.thread.erased_at:
        return
    if call.status == CallStatus.LOST:
        _charge(state, call, -1)  # the real figures replace the estimate
    else:
        _reserve_for_day(state, call, -1)
    call.reply_ref = None if reply.body is None else state.changeset.put_reply(reply.body)
    call.error_ref = state.changeset.put_blob(reply.error) if reply.error else None
    call.answered_by, call.finish_reason, call.usage = reply.answered_by, reply.finish_reason, reply.usage
    call.input_tokens, call.output_tokens = reply.input_tokens, reply.output_tokens
    call.cost_nanos, call.estimated = reply.cost_nanos, reply.estimated
    if reply.status == CallStatus.LOST:
        _charge_reservation(call)
    _charge(state, call, +1)
    _close(state, call, reply.status, reply.reason, by=WORKER)
    if (step := state.step(call.step)).finished_at:
        restate_step(state, step, by=WORKER)


def charge(state: ThreadState, step_number: int, request: CallRequest, spent: CallResult) -> str | None:
    """Record a call that was made some other way. Returns why, if the budget was used up before it."""
    if state.thread.erased_at:
        return None
    day = _today(state)
    left = _left(state, day, _shared(state), reserved=False)
    call = _new_call(state, state.step(step_number), request, 1, state.changeset.put_request(request.body))
    call.budget_day = day.day if day else ""
    state.save_call(call)
    settle(state, call.number, replace(spent, reason=Code.CHARGED()))
    # Only a limit with nothing left counts. That is how a loop of such calls ends.
    used_up = _Left(*(0 if amount == 0 else None for amount in left))
    tokens = spent.input_tokens + spent.output_tokens
    return _refusal(replace(request, worst_nanos=spent.cost_nanos, worst_tokens=tokens), used_up)


def lose_open_calls(state: ThreadState, step: StepRecord, *, by: Actor) -> None:
    for call in [call for call in state.open_calls.values() if call.step == step.number]:
        _reserve_for_day(state, call, -1)
        _charge_reservation(call)
        _charge(state, call, +1)
        _close(state, call, CallStatus.LOST, Code.ATTEMPT_ENDED(), by=by)


def reject_call(state: ThreadState, number: int) -> None:
    _close(state, state.call(number), CallStatus.REJECTED, Code.REPLY_UNUSED(), by=WORKER)


def _new_call(
    state: ThreadState, step: StepRecord, request: CallRequest, occurrence: int, request_ref: str
) -> CallRecord:
    _ = state.open_calls  # load them first: the query is skipped while `call_count` is 0
    state.thread.call_count += 1
    if request.kind == MODEL:
        step.prompt_version, step.model = request.version, request.model
    else:
        step.tool_name, step.tool_version = request.name, request.version
    state.save_step(step)
    return CallRecord(
        thread_id=state.thread.id,
        number=state.thread.call_count,
        step=step.number,
        kind=request.kind,
        name=request.name,
        version=request.version,
        source_digest=request.source_digest,
        model=request.model,
        stand_in=request.stand_in,
        settings=request.settings,
        price=request.price,
        status=CallStatus.RUNNING,
        occurrence=occurrence,
        request_ref=request_ref,
        started_at=state.now,
    )


def _close(state: ThreadState, call: CallRecord, status: CallStatus, reason: str, *, by: Actor) -> None:
    call.status, call.finished_at = status, call.finished_at or state.now
    call.reason = joined(call.reason, reason)
    state.save_call(call)
    state.changeset.append(Kind.CALL_FINISHED, by, audited(call))


def _charge(state: ThreadState, call: CallRecord, sign: int) -> None:
    step = state.step(call.step)
    for spend in (step, state.thread):
        spend.cost_nanos += sign * (call.cost_nanos or 0)
        spend.unpriced_calls += sign * (call.cost_nanos is None)
        spend.input_tokens += sign * call.input_tokens
        spend.output_tokens += sign * call.output_tokens
        spend.tool_calls += sign * (call.kind == TOOL)
    state.save_step(step)
    _add_to_day(state, call, spent=sign * (call.cost_nanos or 0))


def _charge_reservation(call: CallRecord) -> None:
    call.cost_nanos, call.estimated = call.reserved_nanos, True
    call.output_tokens = min(call.settings.get("max_tokens", 0), call.reserved_tokens)
    call.input_tokens = call.reserved_tokens - call.output_tokens


def _reserve_for_day(state: ThreadState, call: CallRecord, sign: int) -> None:
    _add_to_day(state, call, reserved=sign * (call.reserved_nanos or 0))


def _add_to_day(state: ThreadState, call: CallRecord, *, spent: int = 0, reserved: int = 0) -> None:
    """Also for a flow with no budget, since it may get one before the call is settled."""
    if call.budget_day:
        state.changeset.day_charges += [
            DayTotal(flow, call.budget_day, spent, reserved) for flow in _daily_budgets(state)
        ]


def _require_room(state: ThreadState, day: str) -> None:
    """The day's total was read without a lock, so the commit checks that this change still fits."""
    assert state.days
    changeset, budgets = state.changeset, _daily_budgets(state)
    room = {flow: nanos - _used(_charges(state, flow, day)) for flow, nanos in budgets.items() if nanos is not None}
    if len(budgets) == 1:
        changeset.day_limit = DayLimit(day, room[state.thread.flow])
    elif state.limiter is None:
        changeset.lacks_limiter = True  # a limiter comes with the transaction that the locks below need
    else:
        # A commit checks one flow, so several are checked here, and locked in the order in which it charges them.
        used = {flow: _used([state.days.read(flow, day, lock=True)]) for flow in sorted(budgets)}
        if any(used[flow] > nanos for flow, nanos in room.items()):
            changeset.day_limit = DayLimit(day, -1)  # no total meets it, so the rule is applied again


def _refusal(request: CallRequest, left: _Left) -> str | None:
    name, worst = request.model or request.name, request.worst_nanos
    for nanos, over in ((left.nanos, Code.OVER_DOLLARS), (left.nanos_today, Code.OVER_DOLLARS_TODAY)):
        if nanos is not None and worst is None:
            return Code.NO_PRICE(name)
        if nanos is not None and worst is not None and worst > nanos:
            return over(name, usd_text(worst), usd_text(nanos))
    if left.tokens is not None and request.worst_tokens > left.tokens:
        return Code.OVER_TOKENS(name, request.worst_tokens, left.tokens)
    if left.tool_calls == 0 and request.kind == TOOL:
        return Code.OVER_TOOL_CALLS(name)
    return None
