"""One transaction on one thread: lock it, apply a rule, write, announce, and wake workers after the commit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar
from uuid import UUID

from django.db import connection, transaction

from workflow.config import config
from workflow.engine import clock, waking
from workflow.engine.days import add_to_days
from workflow.engine.reading import read_run, thread_uuid
from workflow.engine.writing import is_one_statement, write_chain, write_run
from workflow.errors import KeyRetired
from workflow.models import Installation
from workflow.rules.chain import INSTALLATION, Chain
from workflow.rules.claiming import claimable
from workflow.rules.records import ThreadRecord
from workflow.rules.run import Journal, Run
from workflow.rules.status import conclude
from workflow.running import faults
from workflow.signals import announced
from workflow.signing.envelopes import Envelope, signer_of

T = TypeVar("T")


def change(thread_id: UUID | str, rule: Callable[[Run], T]) -> T:
    """Joins the caller's transaction, if there is one."""
    return change_run(thread_uuid(thread_id), rule)[1]


def change_run(thread_id: UUID, rule: Callable[[Run], T]) -> tuple[Run, T]:
    with _brief_transaction():
        run = read_run(thread_id, lock=True)
        outcome = apply(run, rule)
        if not run.journal.is_empty:
            commit(run)
    return run, outcome


def apply(run: Run, rule: Callable[[Run], T]) -> T:
    # Never backwards, though two machines' readings of the clock may differ by a moment.
    run.begin(max(clock.now(), run.thread.updated_at))
    outcome = rule(run)
    conclude(run)
    return outcome


def commit(run: Run, *, is_new: bool = False) -> bool:
    """False, with nothing written, if the run was stale."""
    envelopes = [event.data["envelope"] for event in run.journal.events if event.data.get("envelope")]
    alone = not envelopes and _needs_no_transaction(run.journal)
    with nullcontext() if alone else _brief_transaction(savepoint=False):
        if not write_run(run, is_new=is_new):
            return False
        if not alone:
            add_to_days(run.thread.flow, run.journal.day_charges)
            _announce(run.journal, run.thread)
            faults.reach(faults.Point.BEFORE_COMMIT, run)
        if envelopes:
            refuse_retired_keys(envelopes)
        transaction.on_commit(partial(after_commit, run))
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


def _needs_no_transaction(journal: Journal) -> bool:
    """One statement is a transaction by itself, and BEGIN and COMMIT would triple the round trips."""
    listened_to = any(announced.has_listeners(event.kind) for event in journal.events)
    return is_one_statement() and not (listened_to or journal.day_charges or faults.hook)


def after_commit(run: Run) -> None:
    faults.reach(faults.Point.AFTER_COMMIT, run)
    for branch in run.journal.branches.values():
        if claimable(run, branch):
            waking.wake(run.thread.id, bulk=branch.bulk)


@contextmanager
def installation_chain() -> Iterator[Chain]:
    """Record acts that belong to no thread. Take this lock after any thread's, never before."""
    with transaction.atomic():
        tip, _ = Installation.objects.select_for_update().get_or_create(id=INSTALLATION)
        chain = Chain(tip, clock.now())
        yield chain
        tip.save(update_fields=["seq", "head"])
        write_chain(chain)
        _announce(chain, None)


def _announce(chain: Chain, thread: ThreadRecord | None) -> None:
    for event in chain.events:
        announced.send(sender=event.kind, event=event, thread=thread)
