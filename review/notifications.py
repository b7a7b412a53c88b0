"""Notices. Each is written with its event, combined with others into one message per person or chat channel, and sent.

A message holds counts, the names of flows and gates, and links that need a sign-in. It holds no content.
"""

import logging
import sys
import uuid
from collections import Counter, defaultdict
from datetime import timedelta
from smtplib import SMTPRecipientsRefused
from typing import Any, NamedTuple
from urllib.parse import urlencode, urljoin
from uuid import UUID

from django.contrib.auth.base_user import AbstractBaseUser
from django.core.mail import EmailMessage
from django.core.mail.backends.console import EmailBackend
from django.db import transaction
from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet
from django.urls import NoReverseMatch, reverse

from review.accounts.actions import email_of, holding
from review.chat import channels
from review.models import OPEN, Absence, ChatMessage, Mail, Notice, ReviewRequest
from workflow.config import config
from workflow.machine.enums import Phase, Priority
from workflow.models import Branch
from workflow.store import clock
from workflow.store.outbox import delete_in_chunks
from workflow.store.queries import flow_teams
from workflow.teams import NO_TEAM
from workflow.web.permissions import ADMIN

# Singular and plural, the most urgent kind first.
_PHRASES: dict[str, tuple[str, str]] = {
    Notice.Kind.UNKNOWN_EFFECT: ("effect needs reconciling", "effects need reconciling"),
    Notice.Kind.UNAPPROVABLE: ("request has nobody who can approve it", "requests have nobody who can approve them"),
    Notice.Kind.EXPIRING: ("request is about to expire", "requests are about to expire"),
    Notice.Kind.HANDED_OVER: ("request was handed to you", "requests were handed to you"),
    Notice.Kind.OPENED: ("request waits for review", "requests wait for review"),
}
_FOOTER = "These links only open pages. Nothing is decided until you sign in and decide."

QUIET_PERIOD = timedelta(seconds=10)
LONGEST_WAIT = timedelta(minutes=2)
LONGEST_WAIT_FOR_A_BATCH = timedelta(hours=1)

_MAILS_PER_RUN = 200

logger = logging.getLogger("vidima.review")


def post(kind: str, request: ReviewRequest, *, only_for: AbstractBaseUser | None = None) -> None:
    notice_of(kind, request, role=request.role, only_for=only_for).save()


def notice_of(kind: str, request: ReviewRequest, *, role: str, only_for: AbstractBaseUser | None = None) -> Notice:
    return Notice(
        kind=kind,
        role=role,
        only_for_id=only_for.pk if only_for else None,
        thread_id=request.thread_id,
        request=request,
        created_at=clock.now(),
    )


def send_notices() -> None:
    _combine_notices()
    for mail in Mail.due()[:_MAILS_PER_RUN]:
        if mail.claim():
            _send(mail)
    delete_in_chunks(Mail.objects.filter(due_at=None))


def _combine_notices() -> None:
    for bulk in (False, True):
        notices = Notice.objects.filter(bulk=bulk)
        if _is_ready_to_send(notices, bulk):
            mark = uuid.uuid4()
            with transaction.atomic():
                notices.update(gathering=mark)  # another sweeper waits here, and then finds them gone
                ours = Notice.objects.filter(gathering=mark)
                _fill_outboxes(_still_open(ours))
                ours.delete()


def _is_ready_to_send(notices: QuerySet[Notice], bulk: bool) -> bool:
    span = notices.aggregate(first=Min("created_at"), last=Max("created_at"))
    now = clock.now()
    if span["first"] is None:
        return False
    if now - span["first"] >= (LONGEST_WAIT_FOR_A_BATCH if bulk else LONGEST_WAIT):
        return True
    running = Branch.objects.filter(
        phase__in=[Phase.READY, Phase.RUNNING], priority=Priority.LOW, thread__bulk=True, due_at__isnull=False
    )
    return now - span["last"] >= QUIET_PERIOD and not (bulk and running.exists())


def _still_open(notices: QuerySet[Notice]) -> QuerySet[Notice]:
    """Drop notices about what a colleague, a gate's policy or a probe has settled since."""
    unsettled = Exists(Branch.objects.filter(thread_id=OuterRef("thread_id"), phase=Phase.RECONCILE))
    notices = notices.exclude(kind=Notice.Kind.UNAPPROVABLE, request__unapprovable_since=None)
    return notices.filter(Q(request__status=OPEN) | Q(unsettled, kind=Notice.Kind.UNKNOWN_EFFECT))


class Line(NamedTuple):
    kind: str
    flow: str
    gate: str | None
    number: int
    request: UUID | None  # set if the line is about a single request


def _fill_outboxes(notices: QuerySet[Notice]) -> None:
    lines: dict[tuple[type[Mail | ChatMessage], str], list[Line]] = defaultdict(list)
    away, teams = set(Absence.objects.current().values_list("user", flat=True)), flow_teams()
    groups = notices.values_list("kind", "role", "only_for", "thread__flow", "request__gate")
    for kind, role, only_for, flow, gate, count, last in groups.annotate(Count("id"), Max("id")):
        # Not from `notices`, which loses a row as soon as a colleague decides its request.
        line = Line(kind, flow, gate, count, Notice.objects.get(id=last).request_id if count == 1 else None)
        people = list(holding(role, flow).filter(pk=only_for) if only_for else holding(role, flow))
        present = [person for person in people if person.pk not in away]
        # If every admin is away they still get mail, since nobody else can act on it.
        for address in set(filter(None, map(email_of, present or (people if role == ADMIN else [])))):
            lines[Mail, address].append(line)
        if not only_for:
            for address in {each.address for each in channels() if each.hears(role, teams.get(flow, NO_TEAM))}:
                lines[ChatMessage, address].append(line)
    now = clock.now()
    for (outbox, address), own_lines in lines.items():
        subject, body = _compose(own_lines)
        outbox.objects.create(address=address, subject=subject, body=body, created_at=now, due_at=now)


def _compose(lines: list[Line]) -> tuple[str, str]:
    """Subject and body."""
    lines = sorted(lines, key=lambda line: (list(_PHRASES).index(line.kind), line.flow, line.gate or ""))
    totals: Counter[str] = Counter()
    paragraphs = []
    for line in lines:
        totals[line.kind] += line.number
        where = f"{line.flow}, at {line.gate}" if line.gate else line.flow
        paragraphs.append(f"{_phrase(line.kind, line.number)} in {where}:\n{urljoin(config().url, _path(line))}")
    subject = "Vidima: " + ", ".join(_phrase(kind, number) for kind, number in totals.items())
    return subject, "\n\n".join([*paragraphs, _FOOTER]) + "\n"


def _phrase(kind: str, number: int) -> str:
    return f"{number:,} {_PHRASES[kind][number != 1]}"


def _path(line: Line) -> str:
    try:
        if line.kind == Notice.Kind.UNAPPROVABLE:
            return reverse("vidima_review:unapprovable")
        if line.request:
            return reverse("vidima_review:request", args=[line.request])
        if line.gate:
            return f"{reverse('vidima_review:queue')}?{urlencode({'gate': f'{line.flow}/{line.gate}'})}"
        return reverse("vidima_reconcile:queue")
    except NoReverseMatch:  # a host site may leave pages out
        return ""


def _send(mail: Mail) -> None:
    headers = {"Message-ID": f"<{mail.id}@vidima>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(mail.subject, mail.body, to=[mail.address], headers=headers).send()
    except (OSError, ValueError) as error:
        if _is_permanent_failure(error):
            mail.finish()
            then = "It is dropped"
        else:
            then = "It will be tried again" if mail.retry_later() else "It is dropped"
        logger.warning("Mail %s was not sent (%s). %s.", mail.id, type(error).__name__, then)
    else:
        mail.finish()


def _is_permanent_failure(error: Exception) -> bool:
    return isinstance(error, SMTPRecipientsRefused) and all(code >= 500 for code, _ in error.recipients.values())


class Backend(EmailBackend):
    """Prints mail among the logs, since standard output is for a command's results."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, stream=sys.stderr, **kwargs)
