"""A worker's view of one thread in the database. It remembers the thread between commits, and outlasts outages."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar
from uuid import UUID

from django.db import Error, InterfaceError, OperationalError, connection

from workflow import tracing
from workflow.disk import cause_of
from workflow.engine import content, restores
from workflow.engine.changing import apply, change_run, commit
from workflow.engine.heartbeat import beating
from workflow.engine.history import stored_patches
from workflow.engine.reading import read_run, records
from workflow.engine.timeouts import time_limit
from workflow.errors import KeyRetired, TakenAway
from workflow.models import Call, Event, Step
from workflow.rules import effects
from workflow.rules.actors import WORKER
from workflow.rules.claiming import owner
from workflow.rules.jobs import Job
from workflow.rules.patches import StoredPatch
from workflow.rules.records import CallRecord, EventRecord
from workflow.rules.run import Run
from workflow.rules.words import Phase, Task
from workflow.signing.keys import Keyring, keyring

T = TypeVar("T")

LONGEST_PAUSE_SECONDS = 2
IDLE_IN_TRANSACTION = "25P03"  # how PostgreSQL says that it ended the session of a worker that had frozen
PAST_A_LIMIT = "54"  # a class of its errors that no waiting mends

logger = logging.getLogger("vidima.engine")


class DatabaseStore:
    def __init__(self, thread_id: UUID) -> None:
        self.thread_id = thread_id
        self._input_ref = ""
        self._run: Run | None = None
        self._busy = threading.Lock()  # a node may make calls from several threads
        self._home = threading.get_ident()

    def change(self, rule: Callable[[Run], T]) -> T:
        try:
            return self._persistently(lambda: self._change(rule))
        except KeyRetired:  # between signing and committing, so sign again with the new key
            return self._persistently(lambda: self._change(rule))

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        with beating(job):
            if job.node.is_effect and job.task == Task.ATTEMPT:
                self._admit(job)
            with time_limit(job.node.limits.timeout_seconds, unless=self._busy.locked), tracing.within_attempt(job):
                yield

    def patches(self, place: str) -> list[StoredPatch]:
        return self._persistently(lambda: stored_patches(self.thread_id, self._input_ref, seen_from=place))

    def blob(self, digest: str) -> bytes:
        return self._persistently(lambda: content.read(self.thread_id, digest))

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]:
        calls = Call.objects.filter(thread_id=self.thread_id, step__in=steps).order_by("number")
        return self._persistently(lambda: records(CallRecord, calls))

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]:
        found = Step.objects.filter(thread_id=self.thread_id, number__in=steps)
        return self._persistently(lambda: dict(found.values_list("number", "node")))

    def calls_at(self, place: str) -> list[CallRecord]:
        attempts = Step.objects.filter(thread_id=self.thread_id, place=place)
        return self.calls_of(self._persistently(lambda: list(attempts.values_list("number", flat=True))))

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        events = Event.objects.filter(chain=self.thread_id, kind__in=kinds).order_by("seq")
        return self._persistently(lambda: records(EventRecord, events))

    def keys(self) -> Keyring:
        return keyring()

    def _admit(self, job: Job) -> None:
        """Write the effect's mark, or give the effect to an admin if a restored database could repeat it."""
        if not (reason := self._persistently(lambda: restores.admit(job))):
            return

        def hold(run: Run) -> None:
            if branch := owner(run, job):
                effects.hold(run, branch, reason, by=WORKER)

        self._run = None  # it may remember commits that the database has lost
        self.change(hold)
        raise TakenAway

    def _change(self, rule: Callable[[Run], T]) -> T:
        # Put back only after a commit: a rule that raises leaves its run half changed.
        run, self._run = self._run, None
        if not self._input_ref:
            run = read_run(self.thread_id, lock=False)
            self._input_ref = run.thread.input_ref
        # What a worker remembers is nearly always still true, unless others are at work in the same thread.
        if run is not None and len(run.in_phase(Phase.RUNNING)) <= 1:
            try:
                outcome = apply(run, rule)
            except (Exception, TakenAway):
                pass  # perhaps from stale knowledge; if not, it is raised again under the lock
            else:
                if not run.journal.is_empty and commit(run):
                    self._run = run
                    return outcome
        self._run, outcome = change_run(self.thread_id, rule)
        return outcome

    def _persistently(self, work: Callable[[], T]) -> T:
        """A result in hand is worth more than a quick failure, so wait for the database to come back."""
        pause = 0.05
        with self._busy:
            while True:
                try:
                    return work()
                except Error as error:
                    if connection.in_atomic_block or not _is_lost_connection(error):
                        raise
                    logger.warning("The database cannot be used (%s); trying again.", cause_of(error))
                    connection.close()
                    time.sleep(pause)
                    pause = min(pause * 2, LONGEST_PAUSE_SECONDS)
                finally:
                    # Nobody else would close the connection of a thread that a node started.
                    if threading.get_ident() != self._home and not connection.in_atomic_block:
                        connection.close()


def _is_lost_connection(error: Error) -> bool:
    state = getattr(error.__cause__, "sqlstate", None) or ""
    if state.startswith(PAST_A_LIMIT):
        return False
    return isinstance(error, OperationalError | InterfaceError) or state == IDLE_IN_TRANSACTION
