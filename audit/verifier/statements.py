"""A signed statement must fit the one event that holds it."""

from audit.kinds import AuditKind
from workflow.errors import Unverified
from workflow.rules.records import EventRecord
from workflow.rules.words import Answer, Kind, Outcome
from workflow.signing.canonical import timestamp
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.keys import Trusted
from workflow.signing.passkeys import check_statement

STATEMENT_TYPES: dict[str, str] = {
    Kind.GATE_VOTED: "decision",
    Kind.GATE_DECIDED: "decision",
    Kind.EFFECT_SETTLED: "reconciliation",
    Kind.BUDGET_RAISED: "budget",
    Kind.THREAD_ERASED: "erasure",
    Kind.THREAD_EXPIRED: "tombstone",
    AuditKind.HOLD_PLACED: "hold",
    AuditKind.HOLD_RELEASED: "release",
    AuditKind.RETENTION_SET: "retention",
    AuditKind.KEY_ROTATED: "rotation",
}
_ABOUT_THE_SIGNING = {"type", "chain", "head", "at", "actor", "actor_name", "role", "authenticated"}


def statement_in(event: EventRecord, previous: str, trusted: Trusted) -> Statement | None:
    """`previous` is the hash of the event before. None for an event that needs no signature and has none."""
    if not event.data.get("envelope"):
        if _needs_signature(event):
            raise Unverified("it has no signature")
        return None
    statement = verified_statement(event.data["envelope"], trusted)
    expected = {
        "type": STATEMENT_TYPES.get(event.kind, statement["type"]),
        "chain": str(event.chain),
        "head": previous,
        "at": timestamp(event.at),
        "actor": event.actor,
        "actor_name": event.actor_name,
        **{name: value for name, value in event.data.items() if name in statement.keys() - _ABOUT_THE_SIGNING},
    }
    if event.kind == Kind.EFFECT_SETTLED:
        # Most settlements have neither, so leaving them out of the event must not pass either.
        expected |= {name: event.data.get(name) for name in ("differs", "discrepancies_ref")}
    for name, value in expected.items():
        if statement.get(name) != value:
            raise Unverified(f"its statement was signed for another `{name}`")
    check_statement(statement)
    return statement


def _needs_signature(event: EventRecord) -> bool:
    nobody_decided = event.kind == Kind.GATE_DECIDED and event.data["outcome"] == Outcome.EXPIRED
    a_probe_found_it = event.kind == Kind.EFFECT_SETTLED and event.data["answer"] == Answer.PROBE
    return event.kind in STATEMENT_TYPES and not (nobody_decided or a_probe_found_it)
