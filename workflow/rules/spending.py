"""A call reserves its worst case before it goes out, and settles afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workflow.errors import OverBudget
from workflow.money import usd_text
from workflow.rules.actors import WORKER, Actor
from workflow.rules.budgets import TOOL as TOOL
from workflow.rules.budgets import Left, left, today
from workflow.rules.budgets import remaining as remaining
from workflow.rules.days import DayTotal
from workflow.rules.records import CallRecord, StepRecord
from workflow.rules.run import Run
from workflow.rules.steps import audited, restate_step
from workflow.rules.words import CallStatus, Kind

MODEL = "model"


class Crowded(Exception):
    """The call would fit but for what other calls have reserved."""


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: str
    name: str
    version: str
    source_digest: str
    body: bytes  # equal bodies are the same request
    model: str = ""
    stand_in: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # no floats: it goes into an event
    price: dict[str, Any] | None = None
    worst_nanos: int | None = 0  # None where the price is unknown
    worst_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Reply:
    status: CallStatus = CallStatus.COMPLETED
    reason: str = ""  # free of content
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
    passed_over: str  # why the options before it did not fit


def reserve(run: Run, step: StepRecord, options: Sequence[tuple[Request, int]], *, because: str = "") -> Reserved:
    """Open a call for the first (request, occurrence) that the budget allows."""
    may_cost = any(request.worst_nanos != 0 for request, _ in options)
    day = today(run, lock=True) if may_cost else None
    refusals: list[str] = []
    for index, (request, occurrence) in enumerate(options):
        if refusal := _refusal(request, left(run, day, reserved=False)):
            refusals.append(refusal)
        elif _refusal(request, left(run, day, reserved=True)):
            raise Crowded
        else:
            call = _new_call(run, step, request, occurrence, run.journal.keep(request.body))
            call.reserved_nanos, call.reserved_tokens = request.worst_nanos, request.worst_tokens
            call.reason, call.budget_day = "; ".join(filter(None, [*refusals, because])), day.day if day else ""
            _hold_for_the_day(run, call, +1)
            run.save_call(call)
            return Reserved(index, call.number, "; ".join(refusals))
    raise OverBudget("; ".join(refusals))


def reuse(run: Run, step: StepRecord, request: Request, original: CallRecord) -> int:
    call = _new_call(run, step, request, original.occurrence, original.request_ref)
    call.reused_from = original.reused_from or original.number
    call.reply_ref, call.answered_by, call.finish_reason = (
        original.reply_ref,
        original.answered_by,
        original.finish_reason,
    )
    _close(run, call, CallStatus.REUSED, "an earlier attempt had the reply", by=WORKER)
    return call.number


def settle(run: Run, number: int, reply: Reply) -> None:
    call = run.call(number)
    if call.status not in (CallStatus.RUNNING, CallStatus.LOST) or run.thread.erased_at:
        return
    if call.status == CallStatus.LOST:
        _charge(run, call, -1)  # the real figures replace the estimate
    else:
        _hold_for_the_day(run, call, -1)
    call.reply_ref = None if reply.body is None else run.journal.keep(reply.body)
    call.error_ref = run.journal.keep(reply.error) if reply.error else None
    call.answered_by, call.finish_reason, call.usage = reply.answered_by, reply.finish_reason, reply.usage
    call.input_tokens, call.output_tokens = reply.input_tokens, reply.output_tokens
    call.cost_nanos, call.estimated = reply.cost_nanos, reply.estimated
    if reply.status == CallStatus.LOST:
        _charge_reservation(call)
    _charge(run, call, +1)
    _close(run, call, reply.status, reply.reason, by=WORKER)
    if (step := run.step(call.step)).finished_at:
        restate_step(run, step, by=WORKER)


def lose_open_calls(run: Run, step: StepRecord, *, by: Actor) -> None:
    for call in [call for call in run.open_calls.values() if call.step == step.number]:
        _hold_for_the_day(run, call, -1)
        _charge_reservation(call)
        _charge(run, call, +1)
        _close(run, call, CallStatus.LOST, "its attempt ended before a reply was recorded", by=by)


def reject_call(run: Run, number: int) -> None:
    _close(run, run.call(number), CallStatus.REJECTED, "its node could not use the reply", by=WORKER)


def _new_call(run: Run, step: StepRecord, request: Request, occurrence: int, request_ref: str) -> CallRecord:
    _ = run.open_calls  # read while the count below still tells whether there are any
    run.thread.call_count += 1
    if request.kind == MODEL:
        step.prompt_version, step.model = request.version, request.model
    else:
        step.tool_name, step.tool_version = request.name, request.version
    run.save_step(step)
    return CallRecord(
        thread_id=run.thread.id,
        number=run.thread.call_count,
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
        started_at=run.now,
    )


def _close(run: Run, call: CallRecord, status: CallStatus, reason: str, *, by: Actor) -> None:
    call.status, call.finished_at = status, call.finished_at or run.now
    call.reason = "; ".join(filter(None, [call.reason, reason]))
    run.save_call(call)
    run.journal.append(Kind.CALL_FINISHED, by, audited(call))


def _charge(run: Run, call: CallRecord, sign: int) -> None:
    step = run.step(call.step)
    for spend in (step, run.thread):
        spend.cost_nanos += sign * (call.cost_nanos or 0)
        spend.unpriced_calls += sign * (call.cost_nanos is None)
        spend.input_tokens += sign * call.input_tokens
        spend.output_tokens += sign * call.output_tokens
        spend.tool_calls += sign * (call.kind == TOOL)
    run.save_step(step)
    if call.budget_day:
        run.journal.day_charges.append(DayTotal(call.budget_day, spent_nanos=sign * (call.cost_nanos or 0)))


def _charge_reservation(call: CallRecord) -> None:
    call.cost_nanos, call.estimated = call.reserved_nanos, True
    call.output_tokens = min(call.settings.get("max_tokens", 0), call.reserved_tokens)
    call.input_tokens = call.reserved_tokens - call.output_tokens


def _hold_for_the_day(run: Run, call: CallRecord, sign: int) -> None:
    if call.budget_day:
        run.journal.day_charges.append(DayTotal(call.budget_day, reserved_nanos=sign * (call.reserved_nanos or 0)))


def _refusal(request: Request, left: Left) -> str | None:
    name, worst = request.model or request.name, request.worst_nanos
    for nanos, budget in ((left.nanos, "the budget"), (left.nanos_today, "the flow's budget for today")):
        if nanos is not None and worst is None:
            return f"{name} has no known price, which a dollar budget needs; give it `price=` or set VIDIMA_MODEL_PRICE"
        if nanos is not None and worst is not None and worst > nanos:
            return f"{name} may cost ${usd_text(worst)}, and {budget} has ${usd_text(nanos)} left"
    if left.tokens is not None and request.worst_tokens > left.tokens:
        return f"{name} may use {request.worst_tokens:,} tokens, and the budget has {left.tokens:,} left"
    if left.tool_calls == 0 and request.kind == TOOL:
        return f"the budget has no tool call left for {name}"
    return None
