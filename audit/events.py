"""Appends signed events to a chain."""

from typing import Any, NamedTuple, Self

from workflow.machine.chain import ChainWriter, EventRecord
from workflow.machine.enums import SWEEPER, Actor
from workflow.signing.envelopes import sign
from workflow.signing.keys import keyring
from workflow.store.transaction import refuse_retired_keys


class Signer(NamedTuple):
    """The actor, their role, and how they authenticated. The caller has checked the role."""

    by: Actor
    role: str
    authenticated: str

    @classmethod
    def command(cls) -> Self:
        return cls(Actor.command(), "admin", "command")


SCHEDULE = Signer(SWEEPER, "policy", "policy")


def append_signed(chain: ChainWriter, kind: str, type: str, signer: Signer, **claims: Any) -> EventRecord:
    statement = chain.statement(type, signer.by, role=signer.role, authenticated=signer.authenticated, **claims)
    envelope = sign(statement, keyring())
    refuse_retired_keys([envelope])
    return chain.append(kind, signer.by, {**claims, "envelope": envelope})
