"""An event in words. One of a kind that is not listed here still shows, under its kind's name."""

from typing import NamedTuple

from audit.kinds import AuditKind
from workflow.models import Event
from workflow.rules.words import Answer, Kind
from workflow.web.formats import label
from workflow.web.statuses import Look, look_of


class Wording(NamedTuple):
    look: Look
    names_actor: bool = True


_PLAIN: dict[str, Wording] = {
    Kind.THREAD_STARTED: Wording(Look("Started", "running", "plain")),
    Kind.THREAD_CANCELLED: Wording(Look("Told to cancel", "stopped", "plain")),
    Kind.THREAD_RETRIED: Wording(Look("Retried", "again", "info")),
    Kind.THREAD_RESTORED: Wording(Look("Restored from a backup", "again", "alarm")),
    Kind.THREAD_ERASED: Wording(Look("Content erased", "stopped", "plain")),
    AuditKind.HOLD_PLACED: Wording(Look("Put on legal hold", "shield", "warn")),
    AuditKind.HOLD_RELEASED: Wording(Look("Released from legal hold", "shield", "plain")),
    Kind.BUDGET_RAISED: Wording(Look("Budget raised", "plus", "info")),
    Kind.VALUE_SENT: Wording(Look("A value was sent", "inbox", "info")),
    Kind.GATE_WITHDRAWN: Wording(Look("The request was withdrawn", "stopped", "plain"), False),
    Kind.STEP_LATE: Wording(Look("A result came late, and changed nothing", "clock", "warn"), False),
    Kind.EFFECT_UNKNOWN: Wording(Look("Held for reconciliation", "alert", "alarm"), False),
    Kind.EFFECT_PROBE_ASKED: Wording(Look("A probe was asked for", "info", "plain")),
    Kind.EFFECT_ALARM_CLEARED: Wording(Look("The alarm was cleared", "check", "plain")),
    Kind.EFFECT_ALARM: Wording(Look("An effect reported success after it was settled", "alert", "bad"), False),
}
_PROBES = {"found": "The probe found the effect", "nothing": "The probe found nothing", "error": "The probe failed"}
_SETTLED: dict[str, str] = {
    Answer.HAPPENED: "Settled as having happened",
    Answer.RUN_AGAIN: "Settled as not having happened, to run again",
    Answer.GIVE_UP: "Given up",
    Answer.PROBE: "Settled by its probe",
}


def wording_of(event: Event) -> Wording:
    data = event.data
    match event.kind:
        case Kind.GATE_DECIDED:
            return Wording(look_of(data["outcome"]), names_actor=bool(data.get("envelope")))
        case Kind.GATE_VOTED:
            return Wording(look_of(data["outcome"])._replace(word="Approved, short of a quorum,"))
        case Kind.THREAD_STATUS:
            return Wording(look_of(data["status"]), False)
        case Kind.EFFECT_PROBED:
            return Wording(Look(_PROBES[data["found"]], "info", "plain"), False)
        case Kind.EFFECT_SETTLED if data.get("differs"):
            return Wording(Look("Settled as having happened, but not as approved,", "alert", "warn"))
        case Kind.EFFECT_SETTLED:
            return Wording(Look(_SETTLED[data["answer"]], "shield", "info"), data["answer"] != Answer.PROBE)
    return _PLAIN.get(event.kind) or Wording(Look(label(event.kind.replace(".", "_")), "info", "plain"))
