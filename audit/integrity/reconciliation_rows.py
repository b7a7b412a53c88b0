"""The rows of the reconciliation desk, against the events about effects."""

from collections.abc import Iterable

from audit.integrity.agreement import agree_all
from audit.integrity.tables import Row, Tables
from review.models import Alarm, Doubt, LateResult
from workflow.definition.graph import Graph
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind
from workflow.signing.envelopes import unverified_statement

_UNSETTLED = {"answer": "", "actor": "", "actor_name": "", "authenticated": "", "reason_ref": None, "settled_at": None}
_SOUNDING = {"cleared_by_name": "", "reason_ref": None, "cleared_at": None}


def check_reconciliations(tables: Tables, events: Iterable[EventRecord], graph: Graph) -> None:
    doubts: dict[int, Row] = {}
    late: dict[int, Row] = {}
    alarms: dict[int, Row] = {}
    for event in events:
        seq, data = event.seq, event.data
        if event.kind == Kind.EFFECT_UNKNOWN:
            doubts[seq] = _stated(event, "step", "node", "place", "key", "approvals", opened_at=event.at) | _UNSETTLED
        elif event.kind == Kind.EFFECT_SETTLED:
            doubts[data["held"]] |= _settlement(event)
        elif event.kind == Kind.STEP_LATE and graph.nodes[data["node"]].is_effect:
            late[seq] = _stated(event, "step", "place", "succeeded", "output_ref", "error_ref", arrived_at=event.at)
        elif event.kind == Kind.EFFECT_ALARM:
            alarms[seq] = {"raised_at": event.at, **_SOUNDING}
        elif event.kind == Kind.EFFECT_ALARM_CLEARED:
            alarms[data["alarm"]] |= _stated(event, "reason_ref", cleared_by_name=event.actor_name, cleared_at=event.at)
    agree_all("the reconciliation of event", tables.take(Doubt), doubts)
    agree_all("the late result of event", tables.take(LateResult), late)
    agree_all("the alarm of event", tables.take(Alarm), alarms)


def _settlement(event: EventRecord) -> Row:
    envelope = event.data.get("envelope")  # verified with its event
    return {
        **_stated(event, "answer", "reason_ref", actor=event.actor, actor_name=event.actor_name),
        "authenticated": unverified_statement(envelope)["authenticated"] if envelope else "",
        "settled_at": event.at,
    }


def _stated(event: EventRecord, *names: str, **more: object) -> Row:
    return {name: event.data.get(name) for name in names} | more
