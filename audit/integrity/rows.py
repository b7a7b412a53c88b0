"""Checks that a thread's rows, which the pages show, match its events."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import F, Model
from pydantic_core import from_json

from audit.models import Hold, Leaf, Tombstone
from audit.verifier.history import Gates, Ledger, ThreadHistory, within
from review.models import OPEN, WITHDRAWN, Alarm, Decision, LateResult, ReviewRequest, UnknownOutcome
from workflow.definition.graph import EFFECTS
from workflow.errors import Unverified
from workflow.machine.chain import EventRecord
from workflow.machine.enums import CallStatus, Kind, Status, StepStatus
from workflow.machine.patches import Move
from workflow.machine.state import CallRecord, StepRecord
from workflow.machine.steps import audited
from workflow.models import Blob, Branch, Call, Delivery, Event, Step, StoredFile, Thread, Unsealed
from workflow.signing.envelopes import unverified_statement

_UNSETTLED = {"answer": "", "actor": "", "actor_name": "", "authenticated": "", "reason_ref": None, "settled_at": None}
_UNCLEARED = {"cleared_by_name": "", "reason_ref": None, "cleared_at": None}
_MANIFEST_COLUMNS = ("step", "place", "flow", "gate", "role", "against_policy", "spot_check")
_START_COLUMNS = ("node", "kind", "place", "visit", "item", "attempt", "source_digest", "worker", "started_at")

Row = dict[str, Any]


class Table(NamedTuple):
    model: type[Model]
    chain: str  # the lookup from a row to its chain
    order: tuple[str, ...] = ()
    chunk_size: int = 500


TABLES = (
    Table(Thread, "id"),
    Table(Event, "chain", ("seq",)),
    Table(Leaf, "chain", ("seq",)),
    Table(Unsealed, "chain", ("seq",)),
    Table(Blob, "chain", ("digest",), chunk_size=16),  # each may be megabytes
    Table(StoredFile, "chain"),
    Table(Step, "thread_id", ("number",)),
    Table(Call, "thread_id", ("number",)),
    Table(Branch, "thread_id"),
    Table(Delivery, "thread_id", ("seq",)),
    Table(ReviewRequest, "thread_id", ("seq",)),
    Table(Decision, "request__thread_id", ("seq",)),
    Table(UnknownOutcome, "thread_id", ("seq",)),
    Table(LateResult, "thread_id", ("seq",)),
    Table(Alarm, "doubt__thread_id", ("seq",)),
    Table(Hold, "thread_id"),
    Table(Tombstone, "chain"),
)


class _Cursor:
    def __init__(self, table: Table, bounds: dict[str, UUID]) -> None:
        self._name = table.model._meta.db_table
        rows = table.model._default_manager.filter(**{f"{table.chain}__{way}": to for way, to in bounds.items()})
        columns = [field.attname for field in table.model._meta.concrete_fields]
        ordered = rows.values(*columns, of_chain=F(table.chain)).order_by(table.chain, *table.order)
        self.rows: Any = ordered.iterator(table.chunk_size)
        self.chain: UUID | None = None
        self.advance()

    def advance(self) -> None:
        with within(f"a row of {self._name}" + (f" at or after chain {self.chain}" if self.chain else "")):
            self.row: Row = next(self.rows, {"of_chain": None})
        self.chain = self.row.pop("of_chain")


class Tables:
    """Reads the audited tables in step, chain by chain, within `bounds` such as `gt=`. Use it in a transaction."""

    def __init__(self, **bounds: UUID) -> None:
        self._bounds = bounds
        self._cursors: dict[type[Model], _Cursor] = {}

    @classmethod
    def opened(cls, **bounds: UUID) -> closing["Tables"]:
        return closing(cls(**bounds))

    def chains(self) -> Iterator[UUID]:
        """Each chain that any table has a row of. The caller takes all its rows before the next."""
        for table in TABLES:
            self._cursors[table.model] = _Cursor(table, self._bounds)
        while waiting := [cursor.chain for cursor in self._cursors.values() if cursor.chain is not None]:
            self.chain = min(waiting)
            yield self.chain

    def take(self, model: type[Model]) -> Iterator[Row]:
        cursor = self._cursors[model]
        while cursor.chain == self.chain:
            yield cursor.row
            cursor.advance()

    def has(self, model: type[Model]) -> bool:
        return self._cursors[model].chain == self.chain

    def left_over(self) -> list[str]:
        return [model._meta.db_table for model in self._cursors if self.has(model)]

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.rows.close()


def check_rows(thread: Row, history: ThreadHistory, tables: Tables) -> list[str]:
    """Returns the blobs of running calls, which no event refers to yet."""
    ledger = history.ledger
    _compare("the thread's row", thread, _thread_row(history))
    # A failed thread's other children go on, and their steps still wait.
    calls = {event.data["step"] for event in history.links.started.values() if ledger.status == Status.FAILED}
    busy = {branch["step"] for branch in tables.take(Branch) if not ledger.has_ended or branch["step"] in calls}
    unfinished = _check_steps(tables.take(Step), ledger, busy, count=thread["step_count"])
    requests = _check_calls(tables.take(Call), ledger, unfinished, count=thread["call_count"])
    _check_reviews(tables, history.gates)
    _check_reconciliations(tables, ledger.about_effects, ledger.steps)
    takers = {step.get("output_ref"): number for number, step in ledger.steps.items()}
    sent = {
        seq: {"wait": data["wait"], "patch_ref": data["patch_ref"], "step": takers.get(data["patch_ref"])}
        for seq, data in ledger.deliveries.items()
    }
    _compare_all("the delivery of event", tables.take(Delivery), sent)

    _check_hold(list(tables.take(Hold)), ledger.hold)
    return requests


def check_summary(thread: Row, summary: bytes) -> None:
    stated = from_json(summary)
    reason = stated["reason"]
    _compare("the thread's row", thread, {"facts": stated["facts"], "reason": reason, "ending_reason": reason})


def _thread_row(history: ThreadHistory) -> Row:
    ledger, started = history.ledger, history.ledger.started
    ended = {"cause": ledger.cause, "ending": ledger.status, "ending_cause": ledger.cause}
    return {
        **{name: started.data[name] for name in ("flow", "input_ref")},
        "version": [started, *ledger.moves][-1].data["version"],
        "definition_id": history.gates.graph.fingerprint,
        "moves": [Move.of(event.seq, event.data)._asdict() for event in ledger.moves] or None,
        "started_by": started.actor,
        "parent_id": UUID(started.data["parent"]["thread"]) if "parent" in started.data else None,
        "depth": started.data.get("parent", {}).get("depth", 0),
        "started_by_name": started.actor_name,
        "created_at": started.at,
        "status": ledger.status,
        "outcome": ledger.outcome,
        "status_since": ledger.status_since,
        "finished_at": ledger.status_since if ledger.has_ended else None,
        "family": ledger.family,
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
        _compare_all("the legal hold of event", ({**row, "seq": placed.seq} for row in rows), {placed.seq: stated})
    elif rows:
        raise Unverified("it has a row of a legal hold, which no event placed")


def _check_steps(rows: Iterable[Row], ledger: Ledger, busy: set[int], *, count: int) -> set[int]:
    numbers, unfinished = set(), set()
    for row in rows:
        number = row["number"]
        stated = audited(_record(StepRecord, row))
        numbers.add(number)
        if number in ledger.steps:
            _compare(f"step {number}", stated, dict.fromkeys(stated) | ledger.steps[number])
            continue
        if number not in busy or row["status"] not in (StepStatus.RUNNING, StepStatus.WAITING):
            raise Unverified(f"step {number} has a row, but no event")
        unfinished.add(number)
        _compare(f"step {number}", row, {**ledger.spend(number), "output_ref": None, "error_ref": None})
        if start := ledger.started_steps.get(number):
            _compare(f"step {number}", stated, {name: start.get(name) for name in _START_COLUMNS})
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
            _compare(f"call {number}", stated, dict.fromkeys(stated) | ledger.calls[number])
        elif row["status"] == CallStatus.RUNNING and row["step"] in unfinished:
            _compare(f"call {number}", row, {"cost_nanos": 0, "input_tokens": 0, "output_tokens": 0, "reply_ref": None})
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
    return record(**{name: row[name] for name in record.__struct_fields__})


def _check_reviews(tables: Tables, gates: Gates) -> None:
    requests = list(tables.take(ReviewRequest))
    expected_requests = {
        seq: {
            **{name: getattr(opening.manifest, name) for name in _MANIFEST_COLUMNS},
            "manifest_data": opening.event.data["manifest"],
            "manifest_digest": opening.event.data["digest"],
            "status": (opening.outcome or WITHDRAWN) if opening.closing else OPEN,
            "opened_at": opening.event.at,
            "closed_at": opening.closing.at if opening.closing else None,
            "changed_items": opening.items,
        }
        for seq, opening in gates.openings.items()
    }
    _compare_all("the request of event", requests, expected_requests)
    ids = {row["seq"]: row["id"] for row in requests}
    expected_decisions = {
        event.seq: {
            "request_id": ids[opened],
            "outcome": event.data["outcome"],
            "final": event.kind == Kind.GATE_DECIDED,
            "actor": event.actor,
            "actor_name": event.actor_name,
            "authenticated": statement["authenticated"] if statement else "",
            "signed_in": statement.get("signed_in", statement["authenticated"]) if statement else "",
            "comment_ref": event.data["comment_ref"],
            "decided_at": event.at,
        }
        for opened, opening in gates.openings.items()
        for event, statement in opening.answers
    }
    _compare_all("the decision of event", tables.take(Decision), expected_decisions)


def _check_reconciliations(tables: Tables, events: Iterable[EventRecord], steps: Mapping[int, Row]) -> None:
    unknown: dict[int, Row] = {}
    late: dict[int, Row] = {}
    alarms: dict[int, Row] = {}
    for event in events:
        seq, data = event.seq, event.data
        if event.kind == Kind.EFFECT_UNKNOWN:
            unknown[seq] = _stated(event, "step", "node", "place", "key", "approvals", opened_at=event.at) | _UNSETTLED
        elif event.kind == Kind.EFFECT_SETTLED:
            unknown[data["held"]] |= _settlement(event)
        elif event.kind == Kind.STEP_LATE and steps[data["step"]]["kind"] in EFFECTS:
            late[seq] = _stated(event, "step", "place", "succeeded", "output_ref", "error_ref", arrived_at=event.at)
        elif event.kind == Kind.EFFECT_ALARM:
            alarms[seq] = {"raised_at": event.at, **_UNCLEARED}
        elif event.kind == Kind.EFFECT_ALARM_CLEARED:
            alarms[data["alarm"]] |= _stated(event, "reason_ref", cleared_by_name=event.actor_name, cleared_at=event.at)
    _compare_all("the reconciliation of event", tables.take(UnknownOutcome), unknown)
    _compare_all("the late result of event", tables.take(LateResult), late)
    _compare_all("the alarm of event", tables.take(Alarm), alarms)


def _settlement(event: EventRecord) -> Row:
    envelope = event.data.get("envelope")  # verified with its event
    return {
        **_stated(event, "answer", "reason_ref", actor=event.actor, actor_name=event.actor_name),
        "authenticated": unverified_statement(envelope)["authenticated"] if envelope else "",
        "settled_at": event.at,
    }


def _stated(event: EventRecord, *names: str, **more: object) -> Row:
    return {name: event.data.get(name) for name in names} | more


def _compare_all(noun: str, rows: Iterable[Row], by_seq: Mapping[int, Row]) -> None:
    expected = dict(by_seq)
    for row in rows:
        if row["seq"] not in expected:
            raise Unverified(f"{noun} {row['seq']} has a row, but no such event")
        _compare(f"{noun} {row['seq']}", row, expected.pop(row["seq"]))
    if expected:
        raise Unverified(f"the row for {noun} {min(expected)} is missing")


def _compare(name: str, row: Row, expected: Row) -> None:
    """The error names the column but not its value, which could be content."""
    for column, value in expected.items():
        if row.get(column) != value:
            raise Unverified(f"{name} differs from the events in `{column}`")
