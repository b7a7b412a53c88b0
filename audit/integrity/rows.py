"""The rows that pages show must say what the events say."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from audit.integrity.agreement import agree, agree_all
from audit.integrity.reconciliation_rows import check_reconciliations
from audit.integrity.review_rows import check_reviews
from audit.integrity.tables import Row, Tables
from audit.models import Hold
from audit.verifier.threads import Ledger, ThreadHistory
from workflow.errors import Unverified
from workflow.models import Branch, Call, Delivery, Step
from workflow.rules.records import CallRecord, EventRecord, StepRecord
from workflow.rules.steps import audited
from workflow.rules.words import CallStatus, StepStatus

_FIXED_AT_THE_START = ("node", "kind", "place", "visit", "item", "attempt", "source_digest", "worker", "started_at")


def check_rows(thread: Row, history: ThreadHistory, tables: Tables) -> list[str]:
    """Gives the blobs of running calls, which no event names yet."""
    ledger = history.ledger
    agree("the thread's row", thread, _thread_row(history))
    busy = {branch["step"] for branch in tables.take(Branch) if not ledger.has_ended}
    unfinished = _check_steps(tables.take(Step), ledger, busy, count=thread["step_count"])
    requests = _check_calls(tables.take(Call), ledger, unfinished, count=thread["call_count"])
    check_reviews(tables, history.gates)
    check_reconciliations(tables, ledger.about_effects, history.gates.graph)
    takers = {step.get("output_ref"): number for number, step in ledger.steps.items()}
    sent = {
        seq: {"wait": data["wait"], "patch_ref": data["patch_ref"], "step": takers.get(data["patch_ref"])}
        for seq, data in ledger.deliveries.items()
    }
    agree_all("the delivery of event", tables.take(Delivery), sent)

    _check_hold(list(tables.take(Hold)), ledger.hold)
    return requests


def check_summary(thread: Row, summary: bytes) -> None:
    stated = from_json(summary)
    reason = stated["reason"]
    agree("the thread's row", thread, {"facts": stated["facts"], "reason": reason, "ending_reason": reason})


def _thread_row(history: ThreadHistory) -> Row:
    ledger, started = history.ledger, history.ledger.started
    ended = {"cause": ledger.cause, "ending": ledger.status, "ending_cause": ledger.cause}
    return {
        **{name: started.data[name] for name in ("flow", "version", "input_ref")},
        "started_by": started.actor,
        "started_by_name": started.actor_name,
        "created_at": started.at,
        "status": ledger.status,
        "outcome": ledger.outcome,
        "status_since": ledger.status_since,
        "finished_at": ledger.status_since if ledger.has_ended else None,
        "restored": ledger.restored,
        "erased_at": ledger.erasure.at if ledger.erasure else None,
        **{f"budget_{name}": ceiling for name, ceiling in ledger.budget.items()},
        **ledger.spend(),
        **(ended if ledger.has_ended else {}),
        **({"reason": "", "ending_reason": "", "facts": {}} if ledger.erasure else {}),
    }


def _check_hold(rows: list[Row], placed: EventRecord | None) -> None:
    if placed:
        stated = {"by_name": placed.actor_name, "reason_ref": placed.data["reason_ref"], "since": placed.at}
        agree_all("the legal hold of event", ({**row, "seq": placed.seq} for row in rows), {placed.seq: stated})
    elif rows:
        raise Unverified("it has a row of a legal hold, which no event placed")


def _check_steps(rows: Iterable[Row], ledger: Ledger, busy: set[int], *, count: int) -> set[int]:
    numbers, unfinished = set(), set()
    for row in rows:
        number = row["number"]
        stated = audited(_record(StepRecord, row))
        numbers.add(number)
        if number in ledger.steps:
            agree(f"step {number}", stated, dict.fromkeys(stated) | ledger.steps[number])
            continue
        if number not in busy or row["status"] not in (StepStatus.RUNNING, StepStatus.WAITING):
            raise Unverified(f"step {number} has a row, but no event")
        unfinished.add(number)
        agree(f"step {number}", row, {**ledger.spend(number), "output_ref": None, "error_ref": None})
        if start := ledger.started_steps.get(number):
            agree(f"step {number}", stated, {name: start.get(name) for name in _FIXED_AT_THE_START})
    _check_numbers("step", numbers, {*ledger.steps, *ledger.started_steps}, count)
    return unfinished


def _check_calls(rows: Iterable[Row], ledger: Ledger, unfinished: set[int], *, count: int) -> list[str]:
    numbers = set()
    requests = []
    for row in rows:
        number = row["number"]
        stated = audited(_record(CallRecord, row))
        numbers.add(number)
        if number in ledger.calls:
            agree(f"call {number}", stated, dict.fromkeys(stated) | ledger.calls[number])
        elif row["status"] == CallStatus.RUNNING and row["step"] in unfinished:
            agree(f"call {number}", row, {"cost_nanos": 0, "input_tokens": 0, "output_tokens": 0, "reply_ref": None})
            requests.append(row["request_ref"])
        else:
            raise Unverified(f"call {number} has a row, but no event")
    _check_numbers("call", numbers, set(ledger.calls), count)
    return requests


def _check_numbers(noun: str, with_rows: set[int], with_events: set[int], count: int) -> None:
    if missing := (with_events | set(range(1, len(with_rows) + 1))) - with_rows:
        raise Unverified(f"the row of {noun} {min(missing)} is missing")
    if count != len(with_rows):
        raise Unverified(f"the thread's row has `{noun}_count` {count}, but there are {len(with_rows)} such rows")


def _record(record: Any, row: Row) -> Any:
    return record(**{name: row[name] for name in record.__dataclass_fields__})
