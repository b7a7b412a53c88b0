"""Whether a signed event holds now, under the keys that this server trusts now."""

from collections.abc import Sequence
from dataclasses import dataclass

from audit.integrity.enrolments import was_enrolled
from audit.verifier.statements import statement_in
from workflow.errors import Refused, Unverified
from workflow.models import Event
from workflow.signing import passkeys
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import Statement
from workflow.signing.keys import Trusted, keyring


@dataclass(frozen=True)
class Signature:
    statement: Statement | None = None  # only where it holds
    by_passkey: bool = False
    fault: str = ""


def signatures_of(events: Sequence[Event]) -> dict[int, Signature | None]:
    """By seq, for events of one thread. None for one that needs no signature and has none."""
    if not events:
        return {}
    wanted = {seq for event in events for seq in (event.seq - 1, event.data.get("opened")) if seq}
    near = {event.seq: event for event in Event.objects.filter(chain=events[0].chain, seq__in=wanted)}
    try:
        trusted = keyring().trusted
    except Refused:  # the keys cannot be read, so none is trusted
        trusted = {}
    return {event.seq: _signature(event, near, trusted) for event in events}


def _signature(event: Event, near: dict[int, Event], trusted: Trusted) -> Signature | None:
    record = event.record()
    previous = near.get(event.seq - 1)
    try:
        statement = statement_in(record, previous.hash if previous else "", trusted)
        if statement is None:
            return None
        if "manifest" in statement:
            opened = near.get(event.data.get("opened"))
            if opened is None or digest_of(opened.data.get("manifest")) != statement["manifest"]:
                raise Unverified("the request on record is not the one that was signed")
        return Signature(statement, by_passkey=_has_passkey(statement))
    except Unverified as fault:
        return Signature(fault=str(fault))


def _has_passkey(statement: Statement) -> bool:
    assertion = passkeys.check_statement(statement)
    if assertion is None:
        return False
    if not was_enrolled(assertion, statement["actor"]):
        raise Unverified("the passkey is not one that this person enrolled")
    return True
