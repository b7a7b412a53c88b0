"""Whether a signed event holds now, under the keys that this server trusts now."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workflow.errors import Refused, Unverified
from workflow.models import Event
from workflow.rules.chain import INSTALLATION
from workflow.signing import passkeys
from workflow.signing.canonical import digest_of, timestamp
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.keys import keyring


@dataclass(frozen=True)
class Signature:
    statement: Statement | None = None  # only where it holds
    by_passkey: bool = False
    fault: str = ""


def signatures_of(events: Sequence[Event]) -> dict[int, Signature]:
    """By seq, for those of one thread's events that are signed, or that a person decided and so must be."""
    signed = [event for event in events if event.data.get("envelope") or _is_an_answer(event)]
    if not signed:
        return {}
    wanted = {seq for event in signed for seq in (event.seq - 1, event.data.get("opened")) if seq}
    near = {event.seq: event for event in Event.objects.filter(chain=signed[0].chain, seq__in=wanted)}
    try:
        trusted = keyring().trusted
    except Refused:
        return {event.seq: Signature(fault="this server's keys cannot be read") for event in signed}
    found = {}
    for event in signed:
        try:
            statement = verified_statement(event.data.get("envelope"), trusted)
            _match(statement, event, near)
            found[event.seq] = Signature(statement, by_passkey=_has_passkey(statement))
        except Unverified as fault:
            found[event.seq] = Signature(fault=str(fault))
    return found


def _is_an_answer(event: Event) -> bool:
    return "opened" in event.data and event.data.get("outcome") not in (None, "expired")


def _has_passkey(statement: Statement) -> bool:
    assertion = passkeys.check_statement(statement)
    if assertion is None:
        return False
    enrolled = Event.objects.filter(chain=INSTALLATION, seq=assertion.enrolled, kind=passkeys.ENROLLED)
    if (statement["actor"], assertion.key) not in ((each.data["account"], each.data["key"]) for each in enrolled):
        raise Unverified("the passkey is not one that this person enrolled")
    return True


def _match(statement: Statement, event: Event, near: dict[int, Event]) -> None:
    """A true signature over something else is worth nothing."""
    previous = near.get(event.seq - 1)
    recorded: dict[str, Any] = {key: value for key, value in event.data.items() if key in statement}
    recorded |= {
        "chain": str(event.chain),
        "head": previous and previous.hash,
        "at": timestamp(event.at),
        "actor": event.actor,
        "actor_name": event.actor_name,
    }
    if "opened" in event.data:
        opened = near.get(event.data["opened"])
        recorded["manifest"] = opened and digest_of(opened.data.get("manifest"))
    for key, value in recorded.items():
        if statement.get(key) != value:
            raise Unverified(f"the record's {key} is not the one that was signed")
