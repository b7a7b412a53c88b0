"""The rows of a commit, and writing them.

A running attempt is kept on its branch, and is appended to `StoredStep` when it stops running. The view behind `Step`
joins the two. On PostgreSQL, any number of commits are one call of a function in
`workflow/sql/commit.postgresql.sql`. SQLite has no round trips, and runs one statement for each row.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models, transaction

from workflow.config import config
from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.enums import Phase, StepStatus
from workflow.machine.state import BranchRecord, ThreadState, Write
from workflow.models import Blob, Branch, Call, Day, Delivery, Event, Installation, StoredStep, Thread, Unsealed
from workflow.runtime import failpoints
from workflow.signing.envelopes import signer_of
from workflow.store import cursors, routines
from workflow.store.pool import pool
from workflow.store.rows import BLOB, BRANCH, CALL, DELIVERY, EVENT, PROGRESS, STEP, SUMMARY, metadata_text
from workflow.store.sql import Row, placeholders, quoted, select, table

LEASE_SLACK = 1 / 16  # of a lease: how much of it a worker may have used before its next step renews it
_ADD_TO_DAY = routines.sql_file("workflow", "add_to_day")
_DELETE_BRANCH = f"DELETE FROM {table(Branch).name} WHERE thread_id = %s AND path = %s"
_NO_BLOB = [None] * len(BLOB.names)


class WriteResult(StrEnum):
    WRITTEN = "written"
    STALE = "stale"  # the thread has changed or is locked, or the daily budget no longer has room
    KEY_RETIRED = "key_retired"


class Commit:
    """One thread's changeset as rows. Another thread may write it, while the state's own thread waits."""

    def __init__(self, state: ThreadState, *, is_new: bool = False) -> None:
        thread, changeset = state.thread, state.changeset
        self.state = state
        self.read_revision = None if is_new else thread.revision
        thread.revision += 1
        self.summary = SUMMARY.values(thread)
        self.is_whole = self.summary != state.stored_summary
        # Of the branches that changed, and of those whose running attempt did.
        self.attempts = {path: _attempt(state, branch) for path, branch in changeset.branches.items()}
        for path, branch in state.branches.items():
            if path not in self.attempts and branch.step in changeset.steps:
                self.attempts[path] = _attempt(state, branch)
        self.steps = [step for step in changeset.steps.values() if step.status != StepStatus.RUNNING]
        self.signers = [signer_of(event.data["envelope"]) for event in changeset.events if event.data.get("envelope")]
        charges = [Write(_ADD_TO_DAY, [*charge]) for charge in sorted(changeset.day_charges)]
        self.writes = charges + changeset.writes

    @property
    def thread_row(self) -> Row:
        row = PROGRESS.row(self.state.thread)
        return row | dict(zip(SUMMARY.names, self.summary, strict=True)) if self.is_whole else row

    @property
    def dropped_rows(self) -> list[Row]:
        return [{"thread_id": self.state.thread.id, "path": path} for path in self.state.changeset.dropped]

    @property
    def branch_rows(self) -> list[Row]:
        branches = self.state.changeset.branches
        return [BRANCH.row(branch) | {"attempt": self.attempts[path]} for path, branch in branches.items()]

    @property
    def attempt_rows(self) -> list[Row]:
        """Writing the rest of such a branch would undo the renewal of its lease."""
        paths = self.attempts.keys() - self.state.changeset.branches.keys()
        return [{"thread_id": self.state.thread.id, "path": path, "attempt": self.attempts[path]} for path in paths]

    @property
    def unsealed_rows(self) -> list[Row]:
        """The sealer finds a thread by its running branch, so a commit needs a mark only if it leaves none."""
        thread = self.state.thread
        return [] if self.state.loaded(Phase.RUNNING) else [{"chain": thread.id, "seq": thread.seq}]

    @property
    def can_be_shared(self) -> bool:
        """Not if it locks a day or the installation: a shared commit could not take those locks in order."""
        changeset = self.state.changeset
        return self.read_revision is not None and not (self.signers or changeset.day_limit or changeset.day_charges)

    @property
    def is_usual_step(self) -> bool:
        """Whether it just starts an attempt on a branch, after finishing the one that was running there, if any."""
        changeset = self.state.changeset
        if self.is_whole or self.writes or self.signers or changeset.dropped or changeset.calls or changeset.deliveries:
            return False
        if len(changeset.branches) != 1 or len(self.attempts) != 1 or len(changeset.blobs) > 2:
            return False
        [(path, attempt)] = self.attempts.items()
        if attempt is None or not self.steps:
            return attempt is not None and not (changeset.events or changeset.blobs)
        is_first_write = self.state.stored_attempts.get(path) == self.steps[0].number
        return is_first_write and len(self.steps) == 1 and len(changeset.events) == 2

    def remember(self) -> None:
        """Call once it is written."""
        state = self.state
        state.stored_summary = self.summary
        state.stored_attempts = {path: state.branches[path].step for path, attempt in self.attempts.items() if attempt}


def _attempt(state: ThreadState, branch: BranchRecord) -> str | None:
    if branch.phase != Phase.RUNNING or branch.step is None:
        return None
    step = state.step(branch.step)
    return metadata_text(step) if step.status == StepStatus.RUNNING else None


def write_commits(commits: Sequence[Commit]) -> list[WriteResult]:
    """Write them in one transaction, in the order given.

    A locked thread is stale if there are several, or if waiting for it would hold one of the pool's connections.
    """
    database = pool.database()
    return (_write_to_postgresql if database.vendor == "postgresql" else _write_to_sqlite)(database, commits)


def write_chain(chain: ChainWriter) -> None:
    database = connections[DEFAULT_DB_ALIAS]
    with database.cursor() as cursor:
        _insert_chain(database, cursor, chain)
        _insert(database, cursor, Unsealed, [{"chain": last.chain, "seq": last.seq} for last in chain.events[-1:]])


def _write_to_postgresql(database: Any, commits: Sequence[Commit]) -> list[WriteResult]:
    first, is_alone = commits[0], len(commits) == 1
    may_wait = is_alone and not pool.has_borrowed()
    if is_alone and first.is_usual_step:
        [is_written] = cursors.call(database, "vidima_commit_step", [may_wait, *_step_arguments(first)])
        return [WriteResult.WRITTEN if is_written else WriteResult.STALE]
    # Where two branches of a thread commit at once, one of them is stale.
    by_id = {commit.state.thread.id: commit for commit in reversed(commits)}
    arguments = _arguments(database, [*by_id.values()][::-1])
    written, is_key_retired = cursors.call(database, "vidima_commit", [may_wait, *arguments])
    if not is_alone:
        failpoints.reach(failpoints.Point.IN_SHARED_COMMIT, first.state)
    if is_key_retired:
        return [WriteResult.KEY_RETIRED]
    done = {by_id[thread_id] for thread_id in written}
    return [WriteResult.WRITTEN if commit in done else WriteResult.STALE for commit in commits]


def _step_arguments(commit: Commit) -> list[Any]:
    thread, changeset = commit.state.thread, commit.state.changeset
    [branch] = changeset.branches.values()
    arguments = [thread.id, commit.read_revision, config().lease_seconds * LEASE_SLACK, *PROGRESS.values(thread)]
    arguments += *BRANCH.values(branch), commit.attempts[branch.path]
    if not commit.steps:
        return arguments
    [step], [finished, moved] = commit.steps, changeset.events
    *_, first_blob, last_blob = _NO_BLOB, _NO_BLOB, *map(BLOB.values, changeset.blobs)
    return [*arguments, *STEP.values(step), *first_blob, *last_blob, *EVENT.values(finished), *EVENT.values(moved)]


def _arguments(database: Any, commits: Sequence[Commit]) -> list[Any]:
    """A commit that starts a thread, signs or has a daily budget is alone."""
    first, changesets, content = commits[0], [commit.state.changeset for commit in commits], bytearray()
    is_new = first.read_revision is None

    def span(value: bytes) -> tuple[int, int]:
        content.extend(value)
        return len(content) - len(value) + 1, len(value)

    tables: list[list[Any]] = [
        [commit.thread_row for commit in commits if commit.is_whole and not is_new],
        [commit.thread_row for commit in commits if not commit.is_whole],
        [row for commit in commits for row in commit.dropped_rows],
        [row for commit in commits for row in commit.branch_rows],
        [row for commit in commits for row in commit.attempt_rows],
        [step for commit in commits for step in commit.steps],
        [CALL.row(call) for each in changesets for call in each.calls.values()],
        [DELIVERY.row(delivery) for each in changesets for delivery in each.deliveries.values()],
        [
            {"chain": blob.chain, "digest": blob.digest, "salt": span(blob.salt), "body": span(blob.body)}
            for each in changesets
            for blob in each.blobs
        ],
        [EVENT.row(event) for each in changesets for event in each.events],
        [row for commit in commits for row in commit.unsealed_rows],
        [
            {"thread_id": commit.state.thread.id, "sql": cursors.composed(database, *write)}
            for commit in commits
            for write in commit.writes
        ],
    ]
    return [
        _array(commit.state.thread.id for commit in commits),
        _array(commit.read_revision or 0 for commit in commits),
        metadata_text(first.thread_row) if is_new else None,
        *(metadata_text(rows) if rows else None for rows in tables),
        content,
        config().lease_seconds * LEASE_SLACK,
        first.state.thread.flow,
        *(changesets[0].day_limit or (None, None)),
        first.signers or None,
    ]


def _array(values: Iterable[object]) -> str:
    """Of ids or numbers, which need no quoting. psycopg takes several times as long over a list."""
    return f"{{{','.join(map(str, values))}}}"


def _write_to_sqlite(database: Any, commits: Sequence[Commit]) -> list[WriteResult]:
    """The transaction locks the whole database."""
    results: list[WriteResult] = []
    with transaction.atomic(savepoint=False), database.cursor() as cursor:
        for commit in commits:
            if len(results) == 1:
                failpoints.reach(failpoints.Point.IN_SHARED_COMMIT, commits[0].state)
            results.append(_write_one(database, cursor, commit))
    return results


def _write_one(database: Any, cursor: Any, commit: Commit) -> WriteResult:
    """The same steps as in `commit.postgresql.sql`."""
    thread, changeset = commit.state.thread, commit.state.changeset
    if limit := changeset.day_limit:
        days = select(Day, "flow = %s AND day = %s", thread.flow, limit.day)
        if sum(day["spent_nanos"] + day["reserved_nanos"] for day in days) > limit.max_used_nanos:
            return WriteResult.STALE
    if commit.signers:
        retired = Installation.objects.get_or_create(id=INSTALLATION)[0].retired_keys.split()
        if any(signer in retired for signer in commit.signers):
            return WriteResult.KEY_RETIRED
    changes = {name: value for name, value in commit.thread_row.items() if name != "id"}
    if commit.read_revision is None:
        _insert(database, cursor, Thread, [commit.thread_row])
    elif not _update(database, cursor, Thread, changes, id=thread.id, revision=commit.read_revision):
        return WriteResult.STALE
    _write_rows(database, cursor, commit)
    return WriteResult.WRITTEN


def _write_rows(database: Any, cursor: Any, commit: Commit) -> None:
    thread, changeset = commit.state.thread, commit.state.changeset
    for row in commit.dropped_rows:
        cursor.execute(_DELETE_BRANCH, _adapted(database, Branch, row))
    _insert(database, cursor, Branch, commit.branch_rows)
    for row in commit.attempt_rows:
        _update(database, cursor, Branch, {"attempt": row["attempt"]}, thread_id=thread.id, path=row["path"])
    _insert(database, cursor, StoredStep, map(STEP.row, commit.steps))
    _insert(database, cursor, Call, map(CALL.row, changeset.calls.values()))
    _insert(database, cursor, Delivery, map(DELIVERY.row, changeset.deliveries.values()))
    _insert_chain(database, cursor, changeset)
    _insert(database, cursor, Unsealed, commit.unsealed_rows)
    for write in commit.writes:
        cursor.execute(*write)


def _insert_chain(database: Any, cursor: Any, chain: ChainWriter) -> None:
    _insert(database, cursor, Blob, map(BLOB.row, chain.blobs))
    _insert(database, cursor, Event, map(EVENT.row, chain.events))


def _insert(database: Any, cursor: Any, model: type[models.Model], rows: Iterable[Row]) -> None:
    for row in rows:
        cursor.execute(_insert_sql(model, tuple(row)), _adapted(database, model, row))


def _update(database: Any, cursor: Any, model: type[models.Model], changes: Row, **where: Any) -> bool:
    assignments, conditions = ([f'"{name}" = %s' for name in names] for names in (changes, where))
    cursor.execute(
        f"UPDATE {table(model).name} SET {', '.join(assignments)} WHERE {' AND '.join(conditions)}",
        [*_adapted(database, model, changes), *_adapted(database, model, where)],
    )
    return bool(cursor.rowcount)


def _adapted(database: Any, model: type[models.Model], row: Row) -> list[Any]:
    fields = _fields_to_adapt(model)
    return [fields[name].get_db_prep_save(value, database) if name in fields else value for name, value in row.items()]


@cache
def _fields_to_adapt(model: type[models.Model]) -> dict[str, Any]:
    kinds = (models.UUIDField, models.DateTimeField, models.ForeignKey)
    return {str(field.column): field for field in table(model).fields if isinstance(field, kinds)}


@cache
def _insert_sql(model: type[models.Model], columns: tuple[str, ...]) -> str:
    into = table(model)
    sql = f"INSERT INTO {into.name} ({quoted(columns)}) VALUES ({placeholders(columns)})"
    if model in (Branch, StoredStep, Call, Delivery):
        changes = ", ".join(f'"{column}" = excluded."{column}"' for column in into.changeable)
        return f"{sql} ON CONFLICT ({quoted(into.key)}) DO UPDATE SET {changes}"
    return f"{sql} ON CONFLICT DO NOTHING" if model in (Blob, Unsealed) else sql
