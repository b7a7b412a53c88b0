"""Who may read content, and the record of what auditors have read."""

from datetime import timedelta
from typing import Any

from django.db.models import Subquery
from django.http import HttpRequest

from workflow.engine import clock
from workflow.engine.changing import installation_chain
from workflow.models import Event, Installation
from workflow.rules.actors import Actor
from workflow.rules.chain import INSTALLATION
from workflow.web.roles import AUDITOR, THREAD_READERS, has_role

CONTENT_READ, CONTENT_EXPORTED = "content.read", "content.exported"

# A page that polls, or is reloaded, is one reading.
_SAME_READING = timedelta(minutes=10)
_EVENTS_SEARCHED = 200


def may_read_content(request: HttpRequest) -> bool:
    return has_role(request, *THREAD_READERS)


def open_content(request: HttpRequest, page: str, **where: Any) -> bool:
    """Whether the page may show content. If so, and the visitor is an auditor, the reading is on the record first."""
    if not may_read_content(request):
        return False
    if has_role(request, AUDITOR):
        _record_reading(Actor.of(request.user), {"page": page, **where})
    return True


def record_export(by: Actor, page: str, **where: Any) -> None:
    """Whatever the role: a file is out of erasure's reach."""
    with installation_chain() as chain:
        chain.append(CONTENT_EXPORTED, by, {"page": page, **where})


def _record_reading(reader: Actor, data: dict[str, Any]) -> None:
    newest = Subquery(Installation.objects.values("seq")[:1])
    recent = Event.objects.filter(chain=INSTALLATION, seq__gt=newest - _EVENTS_SEARCHED)
    theirs = recent.filter(kind=CONTENT_READ, actor=reader.id, at__gt=clock.now() - _SAME_READING)
    if data not in theirs.values_list("data", flat=True):
        # On the installation's chain: reading a thread must not change it.
        with installation_chain() as chain:
            chain.append(CONTENT_READ, reader, data)
