"""What the explorer adds to the engine and to other apps' pages."""

from typing import Any

from django.http import HttpRequest

from audit.explorer.index import announcements
from audit.explorer.index.updating import keep_up
from workflow.engine.chores import add_chore
from workflow.models import Thread
from workflow.web import navigation, slots
from workflow.web.roles import AUDITORS, has_role


def install() -> None:
    announcements.listen()
    add_chore(keep_up, every_seconds=5)
    navigation.add(navigation.Entry("Audit", "vidima_audit:threads", "shield", order=40))
    slots.thread_tabs.add("vidima/audit/thread_tabs.html", _for_auditors, order=10, content_free=True)


def _for_auditors(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return {"thread": thread} if has_role(request, *AUDITORS) else None
