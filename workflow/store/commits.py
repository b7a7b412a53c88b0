"""The rows of a commit, and writing them.

A running attempt is kept on its branch, and is appended to `StoredStep` when it stops running. The view behind `Step`
joins the two. On PostgreSQL, any number of commits are one statement, which calls a function in
`workflow/sql/commit.postgresql.sql` for each. SQLite has no round trips, and runs one statement for each row.
"""

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from functools import cache, lru_cache
from itertools import count
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models, transaction
from pydantic_core import to_json

from workflow.config import config
from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.enums import Phase, StepStatus
from workflow.machine.state import BranchRecord, ThreadState, Write
from workflow.models import Blob, Branch, Call, Day, Delivery, Event, Installation, StoredStep, Thread, Unsealed
from workflow.models.fields import JSONText, json_text
from workflow.runtime import failpoints
from workflow.signing.envelopes import signer_of
from workflow.store import cursors, routines
from workflow.store.pool import pool
from workflow.store.sql import Row, quoted, select, table

# The columns of a thread that change from step to step. None is in an index, so their update is heap-only.
PROGRESS = (
    *("revision", "seq", "head", "step_count", "call_count", "updated_at", "reason", "current_nodes"),
    *("cost_nanos", "unpriced_calls", "input_tokens", "output_tokens", "tool_calls"),
)
LEASE_SLACK = 1 / 16  # of a lease: how much of it a worker may have used before its next step renews it
MAX_PREPARED = 8  # commits in a statement; each number of them is another statement
_ADD_TO_DAY = routines.sql_file("workflow", "add_to_day")


class WriteResult(StrEnum):
    WRITTEN = "written"
    STALE = "stale"  # the thread has changed or is locked, or the daily budget no longer has room
    KEY_RETIRED = "key_retired"


class Columns:
    """Reads some of a model's columns from its records."""

    def __init__(self, model: type[models.Model], *, without: Collection[str]) -> None:
        self.model = model
        self.fields = [field for field in table(model).fields if field.column not in without]
        self.names = [field.column for field in self.fields]
        self.binary = [str(field.column) for field in self.fields if isinstance(field, models.BinaryField)]
        self._json = [index for index, field in enumerate(self.fields) if isinstance(field, JSONText)]
        self._values_of = attrgetter(*self.names)

    def values(self, record: Any) -> list[Any]:
        values = list(self._values_of(record))
        for index in self._json:
            values[index] = json_text(values[index])
        return values

    def row(self, record: Any) -> Row:
        return dict(zip(self.names, self.values(record), strict=True))


_PROGRESS = Columns(Thread, without=set(table(Thread).columns) - set(PROGRESS))
_SUMMARY = Columns(Thread, without=PROGRESS)
_BRANCH = Columns(Branch, without=["thread_id", "attempt"])
_WHOLE_BRANCH = Columns(Branch, without=["thread_id"])  # `attempt` is its last column
_STEP, _CALL, _DELIVERY = (Columns(model, without=["thread_id"]) for model in (StoredStep, Call, Delivery))
_BLOB, _EVENT = (Columns(model, without=["chain"]) for model in (Blob, Event))
_NO_BLOB = [None] * len(_BLOB.names)


class Commit:
    """One thread's changeset as rows. Another thread may write it, while the state's own thread waits."""

    def __init__(self, state: ThreadState, *, is_new: bool = False) -> None:
        thread, changeset = state.thread, state.changeset
        self.state = state
        self.read_revision = None if is_new else thread.revision
        thread.revision += 1
        self.summary = _SUMMARY.values(thread)
        self.is_whole = self.summary != state.stored_summary or changeset.day_limit is not None
        # Of the branches that changed, and of those whose running attempt did.
        self.attempts = {path: _attempt(state, branch) for path, branch in changeset.branches.items()}
        for path, branch in state.branches.items():
            if path not in self.attempts and branch.step in changeset.steps:
                self.attempts[path] = _attempt(state, branch)
        self.steps = [step for step in changeset.steps.values() if step.status != StepStatus.RUNNING]
        self.signers = [signer_of(event.data["envelope"]) for event in changeset.events if event.data.get("envelope")]
        charges = [Write(_ADD_TO_DAY, [thread.flow, *charge]) for charge in sorted(changeset.day_charges)]
        self.writes = charges + changeset.writes

    @property
    def thread_row(self) -> Row:
        row = _PROGRESS.row(self.state.thread)
        return row | dict(zip(_SUMMARY.names, self.summary, strict=True)) if self.is_whole else row

    @property
    def branch_rows(self) -> list[Row]:
        branches = self.state.changeset.branches
        return [_BRANCH.row(branch) | {"attempt": self.attempts[path]} for path, branch in branches.items()]

    @property
    def attempt_rows(self) -> list[Row]:
        """Writing the rest of such a branch would undo the renewal of its lease."""
        branches = self.state.changeset.branches
        return [{"path": path, "attempt": attempt} for path, attempt in self.attempts.items() if path not in branches]

    @property
    def rows(self) -> dict[Columns, list[Row]]:
        changeset = self.state.changeset
        return {
            _STEP: [*map(_STEP.row, self.steps)],
            _CALL: [*map(_CALL.row, changeset.calls.values())],
            _DELIVERY: [*map(_DELIVERY.row, changeset.deliveries.values())],
            **_chain_rows(changeset),
        }

    @property
    def unsealed_seq(self) -> int | None:
        """The sealer finds a thread by its running branch, so a commit needs a mark only if it leaves none."""
        return None if self.state.loaded(Phase.RUNNING) else self.state.thread.seq

    @property
    def can_be_shared(self) -> bool:
        """Not if it locks a day or the installation: a shared commit could not take those locks in order."""
        changeset = self.state.changeset
        return self.read_revision is not None and not (self.signers or changeset.day_limit or changeset.day_charges)

    @property
    def is_usual_step(self) -> bool:
        """Whether it just finishes a branch's running attempt and starts the next."""
        changeset = self.state.changeset
        if self.is_whole or self.writes or self.signers or changeset.dropped or changeset.calls or changeset.deliveries:
            return False
        counts = len(changeset.branches), len(self.attempts), len(self.steps), len(changeset.events)
        if counts != (1, 1, 1, 2) or len(changeset.blobs) > 2:
            return False
        [(path, attempt)] = self.attempts.items()
        return attempt is not None and self.state.stored_attempts.get(path) == self.steps[0].number

    def remember(self) -> None:
        """Call once it is written."""
        state = self.state
        state.stored_summary = self.summary
        state.stored_attempts = {path: state.branches[path].step for path, attempt in self.attempts.items() if attempt}


def _attempt(state: ThreadState, branch: BranchRecord) -> str | None:
    if branch.phase != Phase.RUNNING or branch.step is None:
        return None
    step = state.step(branch.step)
    return to_json(_STEP.row(step)).decode() if step.status == StepStatus.RUNNING else None


def _chain_rows(chain: ChainWriter) -> dict[Columns, list[Row]]:
    return {_BLOB: [*map(_BLOB.row, chain.blobs)], _EVENT: [*map(_EVENT.row, chain.events)]}


def write_commits(commits: Sequence[Commit]) -> list[WriteResult]:
    """Write them in one transaction, in the order given.

    A locked thread is stale if there are several, or if waiting for it would hold one of the pool's connections.
    """
    database = connections[DEFAULT_DB_ALIAS]
    return (_write_to_postgresql if database.vendor == "postgresql" else _write_to_sqlite)(database, commits)


def write_chain(chain: ChainWriter) -> None:
    database = connections[DEFAULT_DB_ALIAS]
    with database.cursor() as cursor:
        for columns, rows in _chain_rows(chain).items():
            _insert(database, cursor, columns.model, rows, chain.tip.id)
        _insert(database, cursor, Unsealed, [{"seq": event.seq} for event in chain.events[-1:]], chain.tip.id)


def _write_to_postgresql(database: Any, commits: Sequence[Commit]) -> list[WriteResult]:
    is_alone = len(commits) == 1
    may_wait = is_alone and (commits[0].read_revision is None or not pool.has_borrowed())
    calls, values = [], []
    for commit in commits:
        function, arguments = _step_call(commit) if commit.is_usual_step else _general_call(database, commit)
        calls.append((function, 1 + len(arguments)))
        values += [may_wait, *arguments]
    results = cursors.call(database, _select(tuple(calls)), values, is_frequent=len(commits) <= MAX_PREPARED)
    if not is_alone:
        failpoints.reach(failpoints.Point.IN_SHARED_COMMIT, commits[0].state)
    return [WriteResult(result) for result in results]


@lru_cache(maxsize=64)
def _select(calls: tuple[tuple[str, int], ...]) -> str:
    numbers = count(1)
    each = (f"{function}({', '.join(f'${next(numbers)}' for _ in range(arity))})" for function, arity in calls)
    return f"SELECT {', '.join(each)}"


def _step_call(commit: Commit) -> tuple[str, list[Any]]:
    thread, changeset = commit.state.thread, commit.state.changeset
    [branch], [step], [finished, moved] = changeset.branches.values(), commit.steps, changeset.events
    *_, first_blob, last_blob = _NO_BLOB, _NO_BLOB, *map(_BLOB.values, changeset.blobs)
    return "vidima_commit_step", [
        *(thread.id, commit.read_revision, config().lease_seconds * LEASE_SLACK),
        *_PROGRESS.values(thread),
        *_BRANCH.values(branch),
        commit.attempts[branch.path],
        *_STEP.values(step),
        *first_blob,
        *last_blob,
        *_EVENT.values(finished),
        *_EVENT.values(moved),
    ]


def _general_call(database: Any, commit: Commit) -> tuple[str, list[Any]]:
    changeset, content = commit.state.changeset, bytearray()

    def span(value: bytes) -> tuple[int, int]:
        content.extend(value)
        return len(content) - len(value) + 1, len(value)

    def encoded(rows: list[Row], binary: Collection[str] = ()) -> str | None:
        if binary:
            rows = [row | {name: span(row[name]) for name in binary} for row in rows]
        return to_json(rows).decode() if rows else None

    return "vidima_commit", [
        commit.state.thread.id,
        commit.read_revision,
        commit.is_whole,
        to_json(commit.thread_row).decode(),
        list(changeset.dropped) or None,
        encoded(commit.branch_rows),
        encoded(commit.attempt_rows),
        *[encoded(rows, columns.binary) for columns, rows in commit.rows.items()],
        content,
        commit.unsealed_seq,
        *(changeset.day_limit or (None, None)),
        commit.signers or None,
        [cursors.composed(database, *write) for write in commit.writes] or None,
    ]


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
        _insert(database, cursor, Thread, [changes], thread.id)
    elif not _update(database, cursor, Thread, changes, id=thread.id, revision=commit.read_revision):
        return WriteResult.STALE
    _write_rows(database, cursor, commit)
    return WriteResult.WRITTEN


def _write_rows(database: Any, cursor: Any, commit: Commit) -> None:
    thread, changeset = commit.state.thread, commit.state.changeset
    if changeset.dropped:
        Branch.objects.filter(thread_id=thread.id, path__in=changeset.dropped).delete()
    _insert(database, cursor, Branch, commit.branch_rows, thread.id)
    for row in commit.attempt_rows:
        _update(database, cursor, Branch, {"attempt": row["attempt"]}, thread_id=thread.id, path=row["path"])
    for columns, rows in commit.rows.items():
        _insert(database, cursor, columns.model, rows, thread.id)
    if commit.unsealed_seq is not None:
        _insert(database, cursor, Unsealed, [{"seq": commit.unsealed_seq}], thread.id)
    for write in commit.writes:
        cursor.execute(*write)


def _insert(database: Any, cursor: Any, model: type[models.Model], rows: Iterable[Row], chain: Any) -> None:
    for row in rows:
        whole = {table(model).key[0]: chain, **row}
        cursor.execute(_insert_sql(model, tuple(whole)), _adapted(database, model, whole))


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
    sql = f"INSERT INTO {into.name} ({quoted(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
    if model in (Branch, StoredStep, Call, Delivery):
        changes = ", ".join(f'"{column}" = excluded."{column}"' for column in into.changeable)
        return f"{sql} ON CONFLICT ({quoted(into.key)}) DO UPDATE SET {changes}"
    return f"{sql} ON CONFLICT DO NOTHING" if model in (Blob, Unsealed) else sql


def store_routines(using: str = DEFAULT_DB_ALIAS) -> list[routines.Routine]:
    """The view of steps and, on PostgreSQL, the commit function. Empty until the tables exist."""
    database = connections[using]
    if database.vendor not in ("postgresql", "sqlite"):  # a host site's other database
        return []
    if table(StoredStep).name not in database.introspection.table_names():
        return []
    lists = {
        "installation": INSTALLATION,
        "thread": SimpleNamespace(
            changeable=quoted(table(Thread).changeable), latest=quoted(table(Thread).changeable, "latest.")
        ),
        "progress": SimpleNamespace(columns=quoted(_PROGRESS.names), latest=quoted(_PROGRESS.names, "latest.")),
        "branch": _column_lists(_WHOLE_BRANCH, database),
        "usual": _usual_step_lists(database),
        "step": _column_lists(_STEP, database),
        **{each.model.__name__.lower(): _column_lists(each, database) for each in (_CALL, _DELIVERY, _BLOB, _EVENT)},
    }
    files = [f"steps.{database.vendor}", *(["commit.postgresql"] if database.vendor == "postgresql" else [])]
    templates = (routines.sql_file("workflow", name) for name in files)
    return [routine for template in templates for routine in routines.routines_in(template.format(**lists))]


def _usual_step_lists(database: Any) -> SimpleNamespace:
    """`vidima_commit_step` has a parameter for each column of these rows, in the order of `_step_call`."""
    rows = {"progress": _PROGRESS, "branch": _WHOLE_BRANCH, "step": _STEP}
    rows |= {"first_blob": _BLOB, "last_blob": _BLOB, "finished": _EVENT, "moved": _EVENT}
    names = {row: columns.names for row, columns in rows.items()}
    names["branch"] = [name for name in names["branch"] if name not in ("path", "due_at")]
    return SimpleNamespace(
        parameters=", ".join(
            f"{row}_{field.column} {field.db_type(database)}" for row in rows for field in rows[row].fields
        ),
        branch_columns=quoted(names["branch"]),
        **{row: ", ".join(f"{row}_{name}" for name in names[row]) for row in rows},
    )


def _column_lists(columns: Columns, database: Any) -> SimpleNamespace:
    def type_of(field: Any) -> str:
        return f'"{field.column}" {"integer[]" if field.column in columns.binary else field.db_type(database)}'

    def value_of(name: str) -> str:
        return f'substring(content FROM "{name}"[1] FOR "{name}"[2])' if name in columns.binary else f'"{name}"'

    # SQLite searches a view by index only if both of its halves give each column the same affinity.
    def stored(field: Any) -> str:
        name = f'"{field.column}"'
        return f"CAST({name} AS text) AS {name}" if isinstance(field, models.DateTimeField) else name

    def extracted(field: Any) -> str:
        value = f"json_extract(attempt, '$.{field.column}')"
        if isinstance(field, models.DateTimeField):
            return f"CAST(replace(replace({value}, 'T', ' '), 'Z', '') AS text)"
        return f"CAST({value} AS {field.db_type(database)})"

    into = table(columns.model)
    return SimpleNamespace(
        columns=quoted(columns.names),
        types=", ".join(map(type_of, columns.fields)),
        values=", ".join(map(value_of, columns.names)),
        key=quoted(into.key),
        changeable=quoted(into.changeable),
        excluded=quoted(into.changeable, "excluded."),
        running=quoted(columns.names, "running."),
        stored=", ".join(map(stored, columns.fields)),
        extracted=", ".join(map(extracted, columns.fields)),
    )


def install_routines(*, using: str = DEFAULT_DB_ALIAS, **_: object) -> None:
    routines.install(store_routines(using), using)


def drop_routines_to_migrate(*, using: str = DEFAULT_DB_ALIAS, plan: list[Any] | None = None, **_: object) -> None:
    """Neither database can alter a table that a view reads."""
    is_ours = any(migration.app_label == Thread._meta.app_label for migration, _ in plan or ())
    if is_ours and (installed := store_routines(using)):
        routines.drop(installed, using)
