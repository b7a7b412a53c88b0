"""Checks the search index against the threads' rows, to detect an edited total or a hidden thread."""

from collections import Counter
from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.db.models import Count, Exists, Model, OuterRef, Sum

from audit.index.update import COSTS, PATHS, index_rows
from audit.models import Path, ThreadCost, ThreadEntry, ThreadTag, Unindexed
from workflow.errors import Unverified
from workflow.models import Thread
from workflow.store.transaction import snapshot

_THREADS_PER_SNAPSHOT = 200
_FIX = "`vidima reindex` builds it again"


def check_index() -> None:
    """Raises `Unverified`. Skips threads that are waiting to be reindexed."""
    remaining = Thread.objects.order_by("id").values_list("id", flat=True)
    batch = list(remaining[:_THREADS_PER_SNAPSHOT])
    while batch:
        with snapshot():
            _check_threads(_up_to_date(batch))
        batch = list(remaining.filter(id__gt=batch[-1])[:_THREADS_PER_SNAPSHOT])
    with snapshot():
        _check_orphans()
        _check_sums()


def _up_to_date(thread_ids: list[UUID]) -> list[UUID]:
    marked = set(Unindexed.objects.filter(thread_id__in=thread_ids).values_list("thread_id", flat=True))
    entries = ThreadEntry.objects.in_bulk(thread_ids)

    def may_lag(thread: Thread) -> bool:
        entry = entries.get(thread.id)
        if entry is None:
            return not thread.has_ended
        return entry.seq < thread.seq and (entry.unsettled or not thread.has_ended)

    threads = Thread.objects.filter(id__in=thread_ids).only("seq", "status")
    return [thread.id for thread in threads if thread.id not in marked and not may_lag(thread)]


def _check_threads(thread_ids: list[UUID]) -> None:
    computed = index_rows(thread_ids)
    expected = _tally([*computed.entries, *computed.costs, *computed.tags])
    stored = _tally(
        [
            *ThreadEntry.objects.filter(id__in=thread_ids),
            *ThreadCost.objects.filter(thread_id__in=thread_ids),
            *ThreadTag.objects.filter(thread_id__in=thread_ids),
        ]
    )
    if differing := (expected - stored) + (stored - expected):
        thread_id = min(row[0] for row in differing)
        raise Unverified(f"thread {thread_id}: the audit pages' index disagrees with its rows; {_FIX}")
    paths = Path.objects.in_bulk(computed.paths)
    for path in computed.paths.values():
        if path.id not in paths or _shape(paths[path.id]) != _shape(path):
            raise Unverified(f"path {path.id}: the audit pages' index disagrees with its threads; {_FIX}")


def _tally(rows: Collection[Model]) -> Counter[tuple[Any, ...]]:
    """Count rows by thread and values. `seq` is ignored: a hold, for example, changes it and nothing else."""
    return Counter(
        (
            getattr(row, "thread_id", row.pk),
            *(getattr(row, field.attname) for field in row._meta.concrete_fields if field.name not in ("id", "seq")),
        )
        for row in rows
    )


def _shape(path: Path) -> tuple[Any, ...]:
    return path.flow, path.version, sorted(path.edges)


def _check_orphans() -> None:
    for table, key in ((ThreadEntry, "id"), (ThreadCost, "thread_id")):
        is_real = Exists(Thread.objects.filter(id=OuterRef(key)))
        has_just_expired = Exists(Unindexed.objects.filter(thread_id=OuterRef(key)))
        for orphan in table.objects.filter(~is_real, ~has_just_expired).values_list(key, flat=True)[:1]:
            raise Unverified(f"thread {orphan}: it is in the audit pages' index, but does not exist; {_FIX}")


def _check_sums() -> None:
    for sums, source in ((COSTS, ThreadCost), (PATHS, ThreadEntry)):
        computed, stored = (
            table._default_manager.values_list(*sums.keys).annotate(
                **{
                    f"all_{name}": Count("*") if (table, name) == (ThreadEntry, "threads") else Sum(name)
                    for name in sums.amounts
                }
            )
            for table in (source, sums.table)
        )
        for day, flow, *_ in (*computed.difference(stored)[:1], *stored.difference(computed)[:1]):
            raise Unverified(f"the audit pages' sums for {flow} on {day} disagree with its threads; {_FIX}")
