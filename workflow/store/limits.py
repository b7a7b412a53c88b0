"""The permits of limits, as rows, and the lines of those who wait for them.

A rate is counted like `at_once`, except that a permit stays in use for `per` after its job ends. A request is sent at
some time during its job, so the system that is called never sees more than `rate` of them in any time of that length.

Nobody polls. Whoever frees a permit offers it to the first waiter that has room in all of its limits, and wakes that
waiter alone. So no waiter has room when the lock is released, and a newcomer that finds room passes nobody.
One lock covers all limits. Take it after a thread's lock, and before any branch's row is written. Every limited
step waits for it, so what runs under it is plain SQL: the ORM takes longer to build a statement than it takes to run.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from uuid import UUID

from django.db import connection, transaction
from django.db.models import Exists, F, Max, OuterRef, Q, QuerySet, TextField, Value
from django.db.models.functions import Concat

from workflow import broker
from workflow.config import config
from workflow.machine.enums import Phase
from workflow.machine.state import Need, Ticket
from workflow.models import Branch, Pause, Permit
from workflow.store import clock, routines
from workflow.store.sql import Row, placeholders, query

LOCK = 0x76696469_6C696D69  # the key of PostgreSQL's advisory lock
OFFER_SECONDS = 300  # for a waiter's message to reach a worker
OVERDUE_SECONDS = 60
DROPS_PER_PASS = 5000
SECONDS_PER_PRIORITY = 3600  # a waiter goes before those of the next higher priority that came this much later

WAITING, OFFERED, TAKEN, ENDED = "waiting", "offered", "taken", "ended"
_SQL = routines.named_statements("workflow", "permits")
Offer = tuple[UUID, str]  # a thread, and the path of its branch


class DatabaseLimiter:
    """Use it in the transaction of a thread's commit."""

    def take(self, ticket: Ticket, needs: Sequence[Need], *, spare: Sequence[Need]) -> str | None:
        rows = [_row(ticket, need, is_spare=False) for need in needs]
        rows += [_row(ticket, need, is_spare=True) for need in spare]
        counters = [row["counter"] for row in rows]
        values = ", ".join(f"({placeholders(row)})" for row in rows)
        _lock()
        query(_SQL["withdraw"].format(counters=placeholders(counters)), ticket.name, ticket.holder, *counters)
        query(_SQL["insert"].format(rows=values), *(value for row in rows for value in row.values()))
        if full := query(_full_limits("%s"), ticket.name, _now() - OVERDUE_SECONDS):
            return str(full[0][0])
        query(_SQL["take"], _end_of_lease(), ticket.name)
        return None

    def leave(self, ticket_name: str) -> None:
        _lock()
        # As with `withdraw`, the sweeper passes on what had been offered to it.
        query(_SQL["free"].format(which=f"ticket = %s AND status IN ('{WAITING}', '{OFFERED}')"), ticket_name)

    def release(self, holder: str, ticket_name: str | None) -> list[Offer]:
        own, names = (
            ("holder = %s AND ticket = %s", [holder, ticket_name]) if ticket_name else ("holder = %s", [holder])
        )
        _lock()
        query(_SQL["end_rates"].format(which=own), _now(), *names)
        return _free(f"{own} AND status <> '{ENDED}'", *names)


def renew(**which: object) -> None:
    """Extend the permits of jobs whose code is running. It waits for no lock. Call in a transaction."""
    permits = Permit.objects.filter(status=TAKEN, **which)
    if unlocked := list(permits.select_for_update(skip_locked=True).values_list("id", flat=True)):
        Permit.objects.filter(id__in=unlocked).update(free_at=F("seconds") + _end_of_lease())


def seconds_to_next_expiry(*, leases: bool) -> float:
    """In plain SQL, since an idle sweeper asks this."""
    [(free_at,)] = query(_SQL["next_expiry"].format(which=_expiring(leases)))
    return math.inf if free_at is None else float(free_at) - _now()


def expire(*, leases: bool) -> None:
    """Free the permits whose time has passed. With `leases`, also those of lost workers. Call in a transaction."""
    _lock()
    _free(f"free_at <= %s AND {_expiring(leases)}", _now())


def _expiring(leases: bool) -> str:
    return "TRUE" if leases else f"status <> '{TAKEN}'"


def has_stranded() -> bool:
    """Whether `clear_stranded` has anything to do. This reads every waiter, so it is done without the lock."""
    return _gone().exists() or _next_waiter(None, locking=False) is not None


def clear_stranded() -> None:
    """Drop the waiters that cannot go on, and make the offers that were missed. Call in a transaction."""
    _lock()
    if gone := list(_gone().values_list("id", "thread_id", "path")[:DROPS_PER_PASS]):
        for branch in {(thread_id, path) for _, thread_id, path in gone}:
            _make_due(*branch)
        _free(f"id IN ({placeholders(gone)})", *(permit_id for permit_id, *_ in gone))
    while ticket := _next_waiter(None):
        _offer(ticket)


def _gone() -> QuerySet[Permit]:
    """Of branches that have stopped or moved on, or whose flow is paused. These join the line again if they go on."""
    can_go_on = Q(phase=Phase.RUNNING) | (Q(phase=Phase.READY) & ~Q(thread__flow__in=Pause.objects.values("flow")))
    branch = Branch.objects.filter(thread_id=OuterRef("thread_id"), path=OuterRef("path"), place=OuterRef("place"))
    # A commit that wrote the branch at the moment of the offer may have left it waiting.
    missed_offer = Q(status=OFFERED) & Exists(branch.filter(phase=Phase.READY, due_at=None))
    # A call waits inside its job, so it leaves the line when that job has crashed or timed out.
    slash = Value("/")
    holder = Concat("worker", slash, "place", slash, "task", slash, "step", output_field=TextField())
    job = branch.filter(phase=Phase.RUNNING).alias(holder=holder).filter(holder=OuterRef("holder"))
    lost_job = Q(ticket__startswith=F("holder")) & ~Exists(job)
    gone = ~Exists(branch.filter(can_go_on)) | missed_offer | lost_job
    return Permit.objects.filter(gone, status__in=[WAITING, OFFERED])


def newest_waiter() -> int:
    return Permit.objects.filter(status=WAITING).aggregate(id=Max("id"))["id"] or 0


def waiters(*, after: int, up_to: int, limit: int) -> list[Permit]:
    return list(Permit.objects.filter(status=WAITING, id__gt=after, id__lte=up_to).order_by("id")[:limit])


def _free(where: str, *arguments: object) -> list[Offer]:
    freed = query(_SQL["free"].format(which=where), *arguments)
    offers = []
    for counter, count in Counter(counter for counter, status in freed if status != WAITING).items():
        while count and (ticket := _next_waiter(counter)):
            offers.append(_offer(ticket))
            count -= 1
    return offers


def _offer(ticket: str) -> Offer:
    thread_id, path = query(_SQL["offer"], _now() + OFFER_SECONDS, ticket)[0]
    _make_due(thread_id := UUID(str(thread_id)), path)
    return thread_id, path


def _make_due(thread_id: UUID, path: str) -> None:
    for lane in query(_SQL["make_due"], connection.ops.adapt_datetimefield_value(clock.now()), thread_id, path):
        transaction.on_commit(partial(broker.wake, thread_id, *lane))


def _next_waiter(counter: str | None, *, locking: bool = True) -> str | None:
    """In one counter's line, or in any."""
    sql = _next_waiter_sql(counter is not None, locking and connection.features.has_select_for_update_skip_locked)
    found = query(sql, *([counter] if counter else []), _now() - OVERDUE_SECONDS)
    return str(found[0][0]) if found else None


@cache
def _next_waiter_sql(in_one_line: bool, locking: bool) -> str:
    return _SQL["next_waiter"].format(
        line="waiter.counter = %s" if in_one_line else "TRUE",
        skip_locked="FOR NO KEY UPDATE SKIP LOCKED" if locking else "",
        full_limits=_full_limits("waiter.ticket"),
    )


@cache
def _full_limits(ticket: str) -> str:
    return _SQL["full_limits"].format(ticket=ticket)


def _row(ticket: Ticket, need: Need, *, is_spare: bool) -> Row:
    """In the order of the columns that are inserted."""
    branch, since = ticket.branch, ticket.since.timestamp()
    return {
        "counter": f"{need.name}/{'rate' if need.seconds else 'at_once'}/{need.key}",
        "name": need.name,
        "size": need.size,
        "seconds": need.seconds,
        "status": WAITING,
        "ticket": ticket.name,
        "holder": ticket.holder,
        "is_spare": is_spare,
        "thread_id": branch.thread_id,
        "path": branch.path,
        "place": branch.place,
        "since": since,
        "turn": since - branch.priority * SECONDS_PER_PRIORITY,
    }


def _lock() -> None:
    if connection.vendor == "postgresql":  # SQLite locks the whole database when a transaction begins
        # Not with `query`, which would take a wait for a poor plan, and have every plan made again under the lock.
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT pg_advisory_xact_lock({LOCK})")


def _end_of_lease() -> float:
    return _now() + config().lease_seconds


def _now() -> float:
    return clock.now().timestamp()
