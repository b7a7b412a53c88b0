"""Finding the entries that are out of date, and writing them anew."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from types import SimpleNamespace
from uuid import UUID

from django.db import connection, transaction
from django.db.models import Exists, OuterRef, Subquery

from audit.explorer.index.digesting import digest
from audit.explorer.index.sums import COSTS, PATHS
from audit.models.index import DailyCost, DailyPath, FilterChoice, Path, ThreadCost, ThreadEntry, ThreadTag, Unindexed
from workflow.engine import clock
from workflow.models import Thread
from workflow.rules.words import Status

_THREADS_AT_ONCE = 100
_THREADS_IN_MEMORY = 5000
_LOCK = 0x7669_6469_6D61_01  # any number that no other advisory lock has


def catch_up(*, at_most: int | None = None, still_for: timedelta | None = None) -> bool:
    """Bring the index up to the moment of the call. False if more than `at_most` threads were out of date.

    A thread that comes to rest leaves a mark. One that runs leaves none, to keep its steps quick, and neither does a
    lost call's late reply, so those two kinds are compared with their entries. `still_for` leaves out running threads
    that have moved more recently than that.
    """
    limit = None if at_most is None else at_most + 1
    up_to_date = ThreadEntry.objects.filter(id=OuterRef("id"), seq=OuterRef("seq"))
    running = Thread.objects.filter(~Exists(up_to_date), status=Status.RUNNING)
    if still_for:
        running = running.filter(updated_at__lt=clock.now() - still_for)
    newest_seq = Subquery(Thread.objects.filter(id=OuterRef("id")).values("seq"))
    settled_late = ThreadEntry.objects.filter(unsettled=True, seq__lt=newest_seq)

    # Running threads come first: one that comes to rest between the queries has left its mark by the last.
    stale = dict.fromkeys(running.values_list("id", flat=True)[:limit])
    stale |= dict.fromkeys(settled_late.values_list("id", flat=True)[:limit])
    stale |= dict.fromkeys(Unindexed.objects.values_list("thread_id", flat=True).distinct()[:limit])
    _reindex_in_batches(islice(stale, at_most))
    return at_most is None or len(stale) <= at_most


def catch_up_briefly() -> bool:
    """As much as a page can do while its visitor waits."""
    return catch_up(at_most=5 * _THREADS_AT_ONCE)


def keep_up() -> None:
    """The chore. It leaves busy threads to the page that asks for them, so that most are read just once."""
    while not catch_up(at_most=_THREADS_IN_MEMORY, still_for=timedelta(minutes=1)):
        continue


def rebuild() -> None:
    """Throw the index away, and read every thread again."""
    with locked():
        for table in (DailyCost, DailyPath, FilterChoice, Path, ThreadCost, ThreadEntry, ThreadTag):
            table.objects.all().delete()
        thread_ids = Thread.objects.values_list("id", flat=True)
        Unindexed.objects.bulk_create((Unindexed(thread_id=each) for each in thread_ids), batch_size=5000)
    catch_up()


@contextmanager
def locked() -> Iterator[None]:
    """One writer at a time. Its holder never waits for a thread's lock, so a thread's holder may wait for this one."""
    with transaction.atomic():
        if connection.vendor == "postgresql":  # SQLite has only ever one writer
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        yield


def _reindex_in_batches(thread_ids: Iterator[UUID]) -> None:
    while batch := list(islice(thread_ids, _THREADS_AT_ONCE)):
        with locked():
            # Before the threads are read: a mark that is committed after this stays for the next time.
            Unindexed.objects.filter(thread_id__in=batch).delete()
            _replace(batch)


def _replace(thread_ids: Collection[UUID]) -> None:
    new = digest(thread_ids)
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
