"""Changing a thread: load its state, apply a rule of the state machine, and commit the changeset.

Every change goes through `commit`. On PostgreSQL that is one statement, which needs no transaction around it.
Outside a transaction, the committer may write it together with those of other threads.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from uuid import UUID
from weakref import WeakSet

from django.db import connection, transaction

from workflow import broker
from workflow.config import config
from workflow.errors import KeyRetired
from workflow.machine.attempts import claimable
from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.enums import Actor
from workflow.machine.lifecycle import conclude
from workflow.machine.messages import start_child
from workflow.machine.state import NewChild, ThreadState
from workflow.models import Installation, Thread
from workflow.runtime import failpoints
from workflow.signals import event_committed, event_recorded, installation_event_recorded
from workflow.signing.envelopes import Envelope, signer_of
from workflow.signing.keys import keyring
from workflow.store import clock, files
from workflow.store.commits import Commit, WriteResult, write_chain, write_commits
from workflow.store.committer import committer
from workflow.store.limits import DatabaseLimiter
from workflow.store.pool import pool
from workflow.store.queries import DatabaseLoader, is_paused, load_state, thread_uuid
from workflow.store.sql import query, table
from workflow.teams import unscoped, with_team

T = TypeVar("T")

CONTENT_EXPORTED = "content.exported"
LOCK_NOT_AVAILABLE = "55P03"  # SQLSTATE
_KEY_RETIRED = (
    "The signing key has been rotated, so nothing was saved. Try again. If this comes again, copy "
    "VIDIMA_HOME/keys to this machine from the one that rotated it."
)


def change(thread_id: UUID | str, rule: Callable[[ThreadState], T], *, lock_seconds: float | None = None) -> T:
    """Apply a rule under the thread's lock, and commit. Joins the caller's transaction, if there is one."""
    return change_state(thread_uuid(thread_id), rule, lock_seconds=lock_seconds)[1]


def change_state(
    thread_id: UUID, rule: Callable[[ThreadState], T], *, lock_seconds: float | None = None
) -> tuple[ThreadState, T]:
    """Like `change`, and also returns the new state."""
    while True:
        with bounded_transaction(lock_seconds=lock_seconds):
            state = load_state(thread_id, lock=True)
            state.limiter = DatabaseLimiter()
            with unscoped():  # a limit is shared among teams
                outcome = apply(state, rule)
            state.limiter = None
            # Under the lock, a commit is stale only if another thread has just used the flow's daily budget.
            if state.changeset.is_empty or commit(state):
                return state, outcome
            transaction.set_rollback(True)  # of any permits that the rule took or released


def lock_free_threads(thread_ids: Iterable[UUID]) -> set[UUID]:
    """Lock those of the threads that nobody else has locked, and return them. It never waits for a row.

    Outside a transaction the locks end at once, so it just tells which threads are free.
    """
    ids = list(thread_ids)
    if not ids or connection.vendor == "sqlite":  # which has no row locks
        return set(ids)
    free = query(f"SELECT id FROM {table(Thread).name} WHERE id = ANY(%s) FOR NO KEY UPDATE SKIP LOCKED", ids)
    return {thread_id for (thread_id,) in free}


def apply(state: ThreadState, rule: Callable[[ThreadState], T]) -> T:
    """Fill a new changeset. Nothing is written."""
    # A thread's time never goes backwards, though two machines' readings of the clock may differ slightly.
    state.begin(max(clock.now(), state.thread.updated_at))
    outcome = rule(state)
    conclude(state)
    return outcome


def commit(state: ThreadState, *, is_new: bool = False) -> bool:
    """Write the changeset atomically. Returns False, and writes nothing, if the rule must be applied again."""
    changeset = state.changeset
    if changeset.lacks_limiter:
        return False
    if changeset.files and not connection.in_atomic_block:
        with bounded_transaction():
            return commit(state, is_new=is_new)
    for event in event_recorded.with_receivers(changeset.events):
        event_recorded.send(event.kind, event=event, thread=state.thread, changeset=changeset)
    failpoints.reach(failpoints.Point.BEFORE_COMMIT, state)
    pending, in_transaction = Commit(state, is_new=is_new), pool.in_transaction()
    result = write_commits([pending])[0] if in_transaction else committer.write(pending)
    if result == WriteResult.KEY_RETIRED:
        raise KeyRetired(_KEY_RETIRED)
    if result == WriteResult.STALE:
        return False
    if changeset.files:
        files.write(state.thread.id, changeset.files.values())
        changeset.files.clear()  # a worker keeps this state, which would keep their bytes
    pending.remember()
    for child in changeset.children:
        _start_child(child)
    if in_transaction:
        transaction.on_commit(partial(_after_commit, state))
    else:
        _after_commit(state)
    return True


def _start_child(child: NewChild) -> None:
    """In the transaction of its parent's commit, so that both are written or neither."""
    thread = child.thread
    state = ThreadState(child.graph, thread, {}, DatabaseLoader(thread.id), keyring, paused=is_paused(thread.flow))
    apply(state, partial(start_child, child=child))
    commit(state, is_new=True)


def _after_commit(state: ThreadState) -> None:
    failpoints.reach(failpoints.Point.AFTER_COMMIT, state)
    handed_over = state.handover.path if state.handover else None  # the worker's pool runs that one
    for branch in state.changeset.branches.values():
        if claimable(state, branch) and branch.path != handed_over:
            broker.wake(state.thread.id, branch.queue, branch.priority)
    for event in event_committed.with_receivers(state.changeset.events):
        with unscoped():
            event_committed.send(event.kind, event=event, thread=state.thread)


@contextmanager
def installation_chain() -> Iterator[ChainWriter]:
    """Record events that belong to no thread. Take this lock after any thread's lock, never before."""
    with transaction.atomic():
        tip, _ = Installation.objects.select_for_update().get_or_create(id=INSTALLATION)
        chain = ChainWriter(tip, clock.now())
        yield chain
        tip.save(update_fields=["seq", "head"])
        write_chain(chain)
        for event in chain.events:
            installation_event_recorded.send(event.kind, event=event)


def record_export(by: Actor, page: str, **where: Any) -> None:
    """Record an export by a user of any role, because erasure cannot reach an exported file."""
    with installation_chain() as chain:
        chain.append(CONTENT_EXPORTED, by, with_team({"page": page, **where}))


def refuse_retired_keys(envelopes: Iterable[Envelope]) -> None:
    """Call in the transaction that stores the envelopes. A rotation takes the same lock, so it sees all that pass."""
    row, _ = Installation.objects.select_for_update().get_or_create(id=INSTALLATION)
    if any(signer_of(envelope) in row.retired_keys.split() for envelope in envelopes):
        raise KeyRetired(_KEY_RETIRED)


@contextmanager
def bounded_transaction(*, lock_seconds: float | None = None) -> Iterator[None]:
    """PostgreSQL ends this transaction if it is idle for one lease, so a frozen process cannot keep a thread locked.

    With `lock_seconds`, a longer wait for a row raises an error for which `is_lock_timeout` holds.
    """
    is_outermost = not connection.in_atomic_block
    with transaction.atomic():
        if is_outermost and connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = {config().lease_seconds * 1000:.0f}")
                if lock_seconds:
                    cursor.execute(f"SET LOCAL lock_timeout = {lock_seconds * 1000:.0f}")
        yield


def is_lock_timeout(error: Exception) -> bool:
    return getattr(error.__cause__, "sqlstate", None) == LOCK_NOT_AVAILABLE


@contextmanager
def snapshot() -> Iterator[None]:
    """Read the database as it was at one moment, without blocking writers."""
    if connection.in_atomic_block:
        with _closing_cursors():
            yield
    elif connection.vendor == "sqlite":
        connection.ensure_connection()
        sqlite: Any = connection
        usual, sqlite.transaction_mode = sqlite.transaction_mode, "DEFERRED"  # the usual mode takes the write lock
        try:
            with transaction.atomic():
                yield
        finally:
            sqlite.transaction_mode = usual
    else:
        with transaction.atomic(), _closing_cursors(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield


@contextmanager
def _closing_cursors() -> Iterator[None]:
    """Close the cursors of unfinished iterators. Left to the garbage collector, one would abort a later transaction."""
    opened: WeakSet[Any] = WeakSet()

    def note(execute: Callable[..., Any], sql: str, parameters: Any, many: bool, context: dict[str, Any]) -> Any:
        if getattr(context["cursor"], "name", None):  # on the server
            opened.add(context["cursor"])
        return execute(sql, parameters, many, context)

    try:
        with connection.execute_wrapper(note):
            yield
    finally:
        for cursor in opened:
            cursor.close()
