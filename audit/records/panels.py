"""What a thread's own page shows of its record."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest

from audit.models import Hold, Leaf, Tombstone
from workflow.models import Event, Thread
from workflow.rules.chain import INSTALLATION
from workflow.rules.words import Kind
from workflow.web.roles import ADMIN, AUDITORS, has_role


def button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    is_auditor, is_admin = has_role(request, *AUDITORS), has_role(request, ADMIN)
    return {"thread": thread, "is_auditor": is_auditor} if is_auditor or is_admin else None


def notices(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    hold = Hold.objects.filter(thread=thread).first()
    erasure = Event.objects.filter(chain=thread.id, kind=Kind.THREAD_ERASED).first() if thread.erased_at else None
    return {"hold": hold, "erasure": erasure} if hold or erasure else None


def tombstone(request: HttpRequest, thread_id: UUID) -> dict[str, Any] | None:
    seq = Tombstone.objects.filter(chain=thread_id).values("seq")
    expiry = Event.objects.filter(chain=INSTALLATION, seq__in=seq).first()
    if expiry is None:
        return None
    return {"expiry": expiry, "leaf": Leaf.objects.filter(chain=thread_id).order_by("seq").last()}
