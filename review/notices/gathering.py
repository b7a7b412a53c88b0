"""Turning notices into one mail for each person, once they have stopped coming."""

import uuid
from collections import defaultdict
from datetime import timedelta

from django.db import transaction
from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet

from review.models import OPEN, Mail, Notice
from review.notices.letters import Line, letter
from review.people.accounts import email_of, holding
from workflow.engine import clock
from workflow.models import Branch
from workflow.rules.words import Phase

QUIET = timedelta(seconds=10)
LONGEST_WAIT = timedelta(minutes=2)
LONGEST_WAIT_FOR_A_BATCH = timedelta(hours=1)


def gather() -> None:
    for bulk in (False, True):
        notices = Notice.objects.filter(bulk=bulk)
        if _is_time(notices, bulk):
            mark = uuid.uuid4()
            with transaction.atomic():
                notices.update(gathering=mark)  # another sweeper waits here, and then finds them gone
                ours = Notice.objects.filter(gathering=mark)
                Mail.objects.bulk_create(_mails(_still_true(ours)))
                ours.delete()


def _is_time(notices: QuerySet[Notice], bulk: bool) -> bool:
    span = notices.aggregate(first=Min("created_at"), last=Max("created_at"))
    now = clock.now()
    if span["first"] is None:
        return False
    if now - span["first"] >= (LONGEST_WAIT_FOR_A_BATCH if bulk else LONGEST_WAIT):
        return True
    at_work = Branch.objects.filter(phase__in=[Phase.READY, Phase.RUNNING], bulk=True, due_at__isnull=False)
    return now - span["last"] >= QUIET and not (bulk and at_work.exists())


def _still_true(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    """Nobody is told of what a colleague, a gate's policy or a probe has settled meanwhile."""
    unsettled = Exists(Branch.objects.filter(thread_id=OuterRef("thread_id"), phase=Phase.RECONCILE))
    return notices.filter(Q(request__status=OPEN) | Q(unsettled, kind=Notice.Kind.UNKNOWN_EFFECT))


def _mails(notices: QuerySet[Notice]) -> list[Mail]:
    lines: dict[str, list[Line]] = defaultdict(list)
    alike = notices.values_list("kind", "role", "only_for", "thread__flow", "request__gate")
    for kind, role, only_for, flow, gate, count, last in alike.annotate(Count("id"), Max("id")):
        line = Line(kind, flow, gate, count, notices.get(id=last).request_id if count == 1 else None)
        people = holding(role).filter(pk=only_for) if only_for else holding(role)
        for address in set(filter(None, map(email_of, people))):
            lines[address].append(line)
    now = clock.now()
    letters = {address: letter(theirs) for address, theirs in lines.items()}
    return [
        Mail(address=address, subject=subject, body=body, created_at=now, due_at=now)
        for address, (subject, body) in letters.items()
    ]
