from typing import Any, NamedTuple, Self

from workflow.machine.chain import ChainWriter, EventRecord
from workflow.machine.enums import SWEEPER, Actor
from workflow.signing.envelopes import sign
from workflow.signing.keys import keyring
from workflow.store.transaction import refuse_retired_keys


class Signer(NamedTuple):
    """Who acts, in which role, and how they were known. The caller has checked that they hold it."""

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
