"""Threads that should be moving and are not. Waiting for a person, a value or one's turn in a batch is not stuck."""

from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Count, Min, Q, QuerySet

from workflow.engine import clock
from workflow.models import Branch, Pause, Thread
from workflow.rules.words import Cause, Phase, Status

STUCK = "stuck"
OVERDUE_AFTER = timedelta(minutes=2)


class Holdup(NamedTuple):
    threads: int
    since: datetime
    finding: str
    advice: str


def stuck(threads: QuerySet[Thread]) -> QuerySet[Thread]:
    return threads.filter(id__in=Branch.objects.filter(_lacking_code() | _untaken() | _unswept()).values("thread"))


def holdups(flow: str = "") -> list[Holdup]:
    kinds = (
        (_untaken(), "ready, but no worker has taken a step", "Check that workers run, or add some."),
        (
            _unswept(),
            "past a lease or a deadline",
            "The sweeper should have acted. Check that it runs, and read its log.",
        ),
        (_lacking_code(), "of a version that no worker has the code of", "Add that version to VIDIMA_FLOWS."),
    )
    found = []
    for condition, finding, advice in kinds:
        branches = Branch.objects.filter(condition, **({"thread__flow": flow} if flow else {}))
        total = branches.aggregate(
            count=Count("thread", distinct=True), due=Min("due_at"), since=Min("thread__status_since")
        )
        if total["count"]:
            found.append(
                Holdup(total["count"], total["due"] if total["due"] < _cutoff() else total["since"], finding, advice)
            )
    return found


def _cutoff() -> datetime:
    return clock.now() - OVERDUE_AFTER


def _untaken() -> Q:
    # A batch's rows queue for as long as it takes, so they are stuck only when none of them moves.
    moving = Thread.objects.filter(bulk=True, updated_at__gte=_cutoff(), step_count__gt=0)
    long_queued = Branch.objects.filter(phase=Phase.READY, bulk=True, due_at__lt=_cutoff())
    lanes = [False, True] if long_queued.exists() and not moving.exists() else [False]
    overdue = Q(phase=Phase.READY, bulk__in=lanes, due_at__lt=_cutoff())
    return overdue & ~Q(thread__flow__in=Pause.objects.values("flow")) & ~Q(thread__cause=Cause.NO_DEFINITION)


def _unswept() -> Q:
    # Both lanes are named so that the index, which starts with phase and lane, serves the query.
    return Q(phase__in=[Phase.RUNNING, Phase.REVIEW, Phase.WAITING], bulk__in=[False, True], due_at__lt=_cutoff())


def _lacking_code() -> Q:
    waiting = Thread.objects.filter(status=Status.RUNNING, cause=Cause.NO_DEFINITION)
    return Q(phase=Phase.READY, thread__in=waiting)
