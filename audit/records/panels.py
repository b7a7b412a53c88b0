"""What a thread's own page shows of its record."""

from typing import Any

from django.http import HttpRequest

from audit.models import Hold
from workflow.models import Event, Thread
from workflow.rules.words import Kind
from workflow.web.roles import ADMIN, AUDITORS, roles_in


def button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    is_auditor, is_admin = not roles_in(request).isdisjoint(AUDITORS), ADMIN in roles_in(request)
    return {"thread": thread, "is_auditor": is_auditor} if is_auditor or is_admin else None


def notices(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    hold = Hold.objects.filter(thread=thread).first()
    erasure = Event.objects.filter(chain=thread.id, kind=Kind.THREAD_ERASED).first() if thread.erased_at else None
    return {"hold": hold, "erasure": erasure} if hold or erasure else None
