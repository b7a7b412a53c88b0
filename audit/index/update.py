"""Maintains the search index: each thread's path, costs and tags, and the daily totals."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, timedelta
from decimal import Context, Decimal, DecimalException
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection, models, transaction
from django.db.models import Exists, OuterRef, Subquery

from audit.models import DailyCost, DailyPath, FilterChoice, Path, ThreadCost, ThreadEntry, ThreadTag, Unindexed
from workflow.drawing import Edge
from workflow.machine import patches
from workflow.machine.budgets import MODEL as MODEL_CALL
from workflow.machine.chain import EventRecord
from workflow.machine.enums import SWEEPER, CallStatus, Kind, Status
from workflow.machine.state import Changeset, Write
from workflow.models import Call, Definition, Event, Step, Thread
from workflow.signals import event_recorded
from workflow.signing.canonical import digest_of, sha256
from workflow.store import clock
from workflow.store.routines import sql_file
from workflow.teams import unscoped
from workflow.text import fact_values

GROUP_KEYS = ("day", "flow", "version", "status")
MODEL, PROMPT, REVIEWER, FACT, HAD = "model", "prompt", "reviewer", "fact", "had"
FIRST, RETRY, LOST, UNPRICED = "first", "retry", "lost", "unpriced"

_MARK = sql_file("audit", "mark_unindexed")
_HAS_LEADING_ZERO = re.compile(r"\+?0\d")
_BATCH_SIZE = 100
_THREADS_IN_MEMORY = 5000
_LOCK = 0x7669_6469_6D61_01  # an arbitrary key for PostgreSQL's advisory lock


@dataclass(frozen=True)
class Sums:
    table: type[models.Model]
    keys: tuple[str, ...]
    amounts: tuple[str, ...]

    def total(self, plus: Iterable[Any], minus: Iterable[Any] = ()) -> list[dict[str, Any]]:
        """Sum the rows by key. Omits keys whose amounts are all zero."""
        totals: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
        for sign, rows in ((1, plus), (-1, minus)):
            for row in rows:
                totals[self._key(row)].update({name: sign * getattr(row, name) for name in self.amounts})
        return [
            dict(zip(self.keys, key, strict=True), **amounts)
            for key, amounts in totals.items()
            if any(amounts.values())
        ]

    def shift(self, plus: list[Any], minus: list[Any]) -> None:
        """Add and subtract rows from the stored totals. The caller holds the index's lock."""
        stored = self.table._default_manager
        keys = {self._key(row) for row in (*plus, *minus)}
        nearby = stored.filter(day__in={key[0] for key in keys}, flow__in={key[1] for key in keys})
        touched = [row for row in nearby if self._key(row) in keys]
        stored.filter(pk__in=[row.pk for row in touched]).delete()
        stored.bulk_create(self.table(**row) for row in self.total([*touched, *plus], minus))

    def _key(self, row: Any) -> tuple[Any, ...]:
        return tuple(getattr(row, name) for name in self.keys)


COSTS = Sums(
    DailyCost,
    (*GROUP_KEYS, "node", "model", "prompt", "stand_in", "purpose"),
    ("calls", "cost_nanos", "unpriced_calls", "input_tokens", "output_tokens"),
)
PATHS = Sums(DailyPath, (*GROUP_KEYS, "path"), ("threads", "cost_nanos", "unpriced_calls"))


class Charge(NamedTuple):
    call: Call
    node: str
    place: str
    attempt: int

    @property
    def purpose(self) -> str:
        if self.call.status == CallStatus.LOST:
            return LOST
        return RETRY if self.attempt > 1 else FIRST


@dataclass
class IndexRows:
    entries: list[ThreadEntry] = field(default_factory=list)
    costs: list[ThreadCost] = field(default_factory=list)
    tags: list[ThreadTag] = field(default_factory=list)
    paths: dict[str, Path] = field(default_factory=dict)
    choices: set[tuple[str, str]] = field(default_factory=set)


def update_index() -> None:
    """The periodic task. It skips active threads, so that most threads are indexed once."""
    while not catch_up(at_most=_THREADS_IN_MEMORY, idle_for=timedelta(minutes=1)):
        continue


def catch_up_briefly() -> bool:
    """Update no more threads than fit in a page request."""
    return catch_up(at_most=5 * _BATCH_SIZE)


@unscoped()
def catch_up(*, at_most: int | None = None, idle_for: timedelta | None = None) -> bool:
    """Update the index. Returns False if more than `at_most` threads were out of date.

    A thread that stops running gets an `Unindexed` mark. Running threads get none, to keep steps fast, and neither does
    a late reply to a lost call: those are found by comparing `seq`. `idle_for` skips running threads that changed
    within that time.
    """
    limit = None if at_most is None else at_most + 1
    up_to_date = ThreadEntry.objects.filter(id=OuterRef("id"), seq=OuterRef("seq"))
    running = Thread.objects.filter(~Exists(up_to_date), status=Status.RUNNING)
    if idle_for:
        running = running.filter(updated_at__lt=clock.now() - idle_for)
    newest_seq = Subquery(Thread.objects.filter(id=OuterRef("id")).values("seq"))
    settled_late = ThreadEntry.objects.filter(unsettled=True, seq__lt=newest_seq)

    # Query running threads first: one that stops between the queries is then found by its mark.
    stale = dict.fromkeys(running.values_list("id", flat=True)[:limit])
    stale |= dict.fromkeys(settled_late.values_list("id", flat=True)[:limit])
    stale |= dict.fromkeys(Unindexed.objects.values_list("thread_id", flat=True).distinct()[:limit])
    _reindex_in_batches(islice(stale, at_most))
    return at_most is None or len(stale) <= at_most


def rebuild() -> None:
    """Delete the index and build it again."""
    with _index_lock():
        for table in (DailyCost, DailyPath, FilterChoice, Path, ThreadCost, ThreadEntry, ThreadTag):
            table.objects.all().delete()
        thread_ids = Thread.objects.values_list("id", flat=True)
        Unindexed.objects.bulk_create((Unindexed(thread_id=each) for each in thread_ids), batch_size=5000)
    catch_up()


def erase_fact_tags(thread_id: UUID) -> None:
    # Without the lock, an update that read the thread before its erasure could write the tags back.
    with _index_lock():
        ThreadTag.objects.filter(thread_id=thread_id, tag__startswith=tag(FACT, "")).delete()


def connect_receivers() -> None:
    """Mark a thread as out of date in the commit that stops it or answers it."""
    event_recorded.connect(_changed_status, sender=Kind.THREAD_STATUS)
    # These can change a thread without changing its status: it waits for a second vote, or at another node.
    for kind in (
        Kind.GATE_VOTED,
        Kind.GATE_DECIDED,
        Kind.EFFECT_SETTLED,
        Kind.VALUE_SENT,
        Kind.THREAD_PATCHED,
        Kind.THREAD_MOVED,
        Kind.CHILD_ENDED,
    ):
        event_recorded.connect(_mark, sender=kind)


def _changed_status(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    if event.data["status"] != Status.RUNNING:
        _mark(event, changeset)


def _mark(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    changeset.writes.append(Write(_MARK, [event.chain.hex]))


@contextmanager
def _index_lock() -> Iterator[None]:
    """Lock the index. Take this after a thread's lock, never before, to avoid deadlock."""
    with transaction.atomic():
        if connection.vendor == "postgresql":  # SQLite allows one writer anyway
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        yield


def _reindex_in_batches(thread_ids: Iterator[UUID]) -> None:
    while batch := list(islice(thread_ids, _BATCH_SIZE)):
        with _index_lock():
            # Delete marks before reading, so that a mark committed later stays for the next update.
            Unindexed.objects.filter(thread_id__in=batch).delete()
            _replace(batch)


def _replace(thread_ids: Collection[UUID]) -> None:
    new = index_rows(thread_ids)
    entries = ThreadEntry.objects.filter(id__in=thread_ids)
    costs = ThreadCost.objects.filter(thread_id__in=thread_ids)
    PATHS.shift(_counted(new.entries), _counted(entries))
    COSTS.shift(new.costs, list(costs))
    for old in (entries, costs, ThreadTag.objects.filter(thread_id__in=thread_ids)):
        old.delete()
    ThreadEntry.objects.bulk_create(new.entries)
    ThreadCost.objects.bulk_create(new.costs)
    ThreadTag.objects.bulk_create(new.tags)
    Path.objects.bulk_create(new.paths.values(), ignore_conflicts=True)
    choices = (FilterChoice(kind=kind, value=value) for kind, value in new.choices)
    FilterChoice.objects.bulk_create(choices, ignore_conflicts=True)


def _counted(entries: Iterable[ThreadEntry]) -> list[SimpleNamespace]:
    return [SimpleNamespace(**vars(entry), threads=1) for entry in entries]


def index_rows(thread_ids: Collection[UUID]) -> IndexRows:
    """Compute the index rows of these threads. Skips threads that no longer exist."""
    # Read threads first: one that changes meanwhile then has a stale `seq`, and is indexed again.
    threads = list(Thread.objects.filter(id__in=thread_ids))
    charges, moves, reviewers = defaultdict(list), defaultdict(list), defaultdict(set)
    for charge in charges_of(thread_ids):
        charges[charge.call.thread_id].append(charge)
    events = Event.objects.filter(chain__in=thread_ids)
    for chain, data in events.filter(kind=Kind.MOVED).values_list("chain", "data"):
        moves[chain].append(data)
    answers = events.filter(kind__in=[Kind.GATE_VOTED, Kind.GATE_DECIDED]).exclude(actor=SWEEPER.id)
    for chain, actor, name in answers.values_list("chain", "actor", "actor_name"):
        reviewers[chain].add(name or actor)

    # The definitions of one version have the same edges, so their threads share paths.
    definitions = Definition.objects.filter(flow__in={thread.flow for thread in threads}).order_by("-created_at")
    first = {(flow, version): key for flow, version, key in definitions.values_list("flow", "version", "pk")}

    found = IndexRows()
    for thread in threads:
        path = path_of(thread, moves[thread.id], first[thread.flow, thread.version])
        _add(found, thread, path, charges[thread.id], reviewers[thread.id])
    return found


def _add(found: IndexRows, thread: Thread, path: Path, charges: list[Charge], reviewers: set[str]) -> None:
    day = thread.created_at.astimezone(UTC).date()
    group = {"day": day, "flow": thread.flow, "version": thread.version, "status": thread.status}
    costs = [ThreadCost(thread_id=thread.id, **row) for row in COSTS.total(_line(each, group) for each in charges)]
    entry = ThreadEntry(
        id=thread.id,
        seq=thread.seq,
        path=path.id,
        created_at=thread.created_at,
        cost_nanos=sum(line.cost_nanos for line in costs),
        unpriced_calls=sum(line.unpriced_calls for line in costs),
        unsettled=any(line.purpose == LOST for line in costs),
        **group,
    )
    facts = {} if thread.erased_at else thread.facts
    named = {(REVIEWER, name) for name in reviewers}
    named |= {pair for line in costs if line.model for pair in ((MODEL, line.model), (PROMPT, line.prompt))}
    had = {line.purpose for line in costs if line.purpose != FIRST}
    if entry.unpriced_calls:
        had.add(UNPRICED)
    tags = {tag(*pair) for pair in named} | {tag(HAD, each) for each in had}
    tags |= {fact_tag(*fact) for fact in fact_values(facts)}

    found.entries.append(entry)
    found.costs += costs
    found.tags += [ThreadTag(thread_id=thread.id, tag=tag) for tag in tags]
    found.paths[path.id] = path
    found.choices |= named | {(FACT, name) for name in facts}


def _line(charge: Charge, group: dict[str, Any]) -> SimpleNamespace:
    call = charge.call
    return SimpleNamespace(
        **group,
        node=charge.node,
        model=call.model,
        prompt=prompt_of(call),
        stand_in=call.stand_in,
        purpose=charge.purpose,
        calls=1,
        cost_nanos=call.cost_nanos or 0,
        unpriced_calls=int(call.cost_nanos is None),
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
    )


def charges_of(thread_ids: Collection[UUID]) -> Iterator[Charge]:
    """The calls that count towards cost, with their steps. Running and reused calls are excluded."""
    settled = Call.objects.filter(thread_id__in=thread_ids).exclude(status__in=[CallStatus.RUNNING, CallStatus.REUSED])
    # Read calls before steps, so that every call's step exists.
    calls = list(settled.defer("settings", "price", "usage").order_by("thread_id", "number"))
    rows = Step.objects.filter(thread_id__in={call.thread_id for call in calls})
    steps = {row[:2]: row[2:] for row in rows.values_list("thread_id", "number", "node", "place", "attempt")}
    for call in calls:
        yield Charge(call, *steps.get((call.thread_id, call.step), ("", "", 1)))


def path_of(thread: Thread, moves: Iterable[Mapping[str, Any]], fingerprint: str) -> Path:
    """Build the path from `moved` events. An edge's count is the highest count in any one branch."""
    by_branch = Counter(
        (Edge(move["from"], move["label"], move["to"]), patches.path_of(move["place"]))
        for move in sorted(moves, key=order_of)
    )
    times: dict[Edge, int] = {}
    for (edge, _), count in by_branch.items():
        times[edge] = max(count, times.get(edge, 0))
    edges = [[*edge, count] for edge, count in times.items()]
    return Path(digest_of([fingerprint, sorted(edges)])[:16], thread.flow, thread.version, edges)


def order_of(move: Mapping[str, Any]) -> tuple[float, ...]:
    # A join has the place of its fork, but sorts after all of that fork's branches.
    return (*patches.order(move["place"]), float("inf")) if move["label"] == "join" else patches.order(move["place"])


def tag(kind: str, value: str) -> str:
    return f"{kind}:{value}"


def prompt_of(call: Call) -> str:
    return f"{call.name}@{call.version}" if call.kind == MODEL_CALL else ""


def fact_tag(name: str, value: str) -> str:
    """A digest, since a fact can be of any length. Ignores letter case, spacing and a number's trailing zeros."""
    plain = " ".join(value.casefold().split())
    try:
        if not _HAS_LEADING_ZERO.match(plain):  # which makes it a reference, such as 00123
            plain = str(Decimal(plain).normalize(Context(prec=len(plain) + 1)))
    except DecimalException:
        plain = {"yes": "true", "no": "false"}.get(plain, plain)
    return tag(FACT, sha256(json.dumps([name, plain]).encode())[:32])
