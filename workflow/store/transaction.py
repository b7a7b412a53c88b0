"""One transaction on one thread: lock it, apply a rule, write, announce, and wake workers after the commit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection, transaction

from workflow import broker
from workflow.config import config
from workflow.errors import KeyRetired
from workflow.machine.attempts import claimable
from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.enums import Actor
from workflow.machine.lifecycle import conclude
from workflow.machine.state import Changeset, ThreadRecord, ThreadState
from workflow.models import Installation
from workflow.runtime import failpoints
from workflow.signals import event_recorded
from workflow.signing.envelopes import Envelope, signer_of
from workflow.store import clock
from workflow.store.queries import add_to_days, load_state, thread_uuid
from workflow.store.sql import is_one_statement, write_chain, write_run

CONTENT_EXPORTED = "content.exported"


@contextmanager
def snapshot() -> Iterator[None]:
    """Read the database as it stood at one moment, holding up no writer."""
    if connection.in_atomic_block:
        yield
    elif connection.vendor == "sqlite":
        connection.ensure_connection()
        sqlite: Any = connection
        usual, sqlite.transaction_mode = sqlite.transaction_mode, "DEFERRED"  # the usual one takes the write lock
        try:
            with transaction.atomic():
                yield
        finally:
            sqlite.transaction_mode = usual
    else:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield


T = TypeVar("T")


def change(thread_id: UUID | str, rule: Callable[[ThreadState], T]) -> T:
    """Joins the caller's transaction, if there is one."""
    return change_run(thread_uuid(thread_id), rule)[1]


def change_run(thread_id: UUID, rule: Callable[[ThreadState], T]) -> tuple[ThreadState, T]:
    with _brief_transaction():
        state = load_state(thread_id, lock=True)
        outcome = apply(state, rule)
        if not state.changeset.is_empty:
            commit(state)
    return state, outcome


def apply(state: ThreadState, rule: Callable[[ThreadState], T]) -> T:
    # Never backwards, though two machines' readings of the clock may differ by a moment.
    state.begin(max(clock.now(), state.thread.updated_at))
    outcome = rule(state)
    conclude(state)
    return outcome


def commit(state: ThreadState, *, is_new: bool = False) -> bool:
    """False, with nothing written, if the run was stale."""
    envelopes = [event.data["envelope"] for event in state.changeset.events if event.data.get("envelope")]
    alone = not envelopes and _needs_no_transaction(state.changeset)
    with nullcontext() if alone else _brief_transaction(savepoint=False):
        if not write_run(state, is_new=is_new):
            return False
        if not alone:
            add_to_days(state.thread.flow, state.changeset.day_charges)
            _announce(state.changeset, state.thread)
            failpoints.reach(failpoints.Point.BEFORE_COMMIT, state)
        if envelopes:
            refuse_retired_keys(envelopes)
        transaction.on_commit(partial(after_commit, state))
    return True


def refuse_retired_keys(envelopes: Iterable[Envelope]) -> None:
    """Call in the transaction that stores them. A rotation takes this lock too, so it lists all that pass."""
    row, _ = Installation.objects.select_for_update().get_or_create(id=INSTALLATION)
    if any(signer_of(envelope) in row.retired_keys.split() for envelope in envelopes):
        raise KeyRetired(
            "The signing key has been rotated, so nothing was saved. Try again. If this comes again, copy "
            "VIDIMA_HOME/keys to this machine from the one that rotated it."
        )


@contextmanager
def _brief_transaction(*, savepoint: bool = True) -> Iterator[None]:
    """PostgreSQL ends it after a lease of silence, or a frozen worker's lock would hold up the sweeper for ever."""
    is_ours = not connection.in_atomic_block
    with transaction.atomic(savepoint=savepoint):
        if is_ours and connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = {config().lease_seconds * 1000:.0f}")
        yield


def _needs_no_transaction(changeset: Changeset) -> bool:
    """One statement is a transaction by itself, and BEGIN and COMMIT would triple the round trips."""
    listened_to = any(event_recorded.has_listeners(event.kind) for event in changeset.events)
    return is_one_statement() and not (listened_to or changeset.day_charges or failpoints.hook)


def after_commit(state: ThreadState) -> None:
    failpoints.reach(failpoints.Point.AFTER_COMMIT, state)
    for branch in state.changeset.branches.values():
        if claimable(state, branch):
            broker.wake(state.thread.id, bulk=branch.bulk)


@contextmanager
def installation_chain() -> Iterator[ChainWriter]:
    """Record acts that belong to no thread. Take this lock after any thread's, never before."""
    with transaction.atomic():
        tip, _ = Installation.objects.select_for_update().get_or_create(id=INSTALLATION)
        chain = ChainWriter(tip, clock.now())
        yield chain
        tip.save(update_fields=["seq", "head"])
        write_chain(chain)
        _announce(chain, None)


def _announce(chain: ChainWriter, thread: ThreadRecord | None) -> None:
    for event in chain.events:
        event_recorded.send(sender=event.kind, event=event, thread=thread)


def record_export(by: Actor, page: str, **where: Any) -> None:
    """Record an export by a user of any role, because erasure cannot reach an exported file."""
    with installation_chain() as chain:
        chain.append(CONTENT_EXPORTED, by, {"page": page, **where})
