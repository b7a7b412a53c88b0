"""What reconciliation adds to the navigation, to a thread's page and to an effect's step."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest

from review.reconcile import queue
from review.reconcile.findings import differing_settlements
from review.reconcile.models import Alarm, Doubt
from workflow.models import Step, Thread
from workflow.web import navigation, slots
from workflow.web.remarks import remarks
from workflow.web.roles import ADMIN, has_role

_SHOWN = 20


def add_to_pages() -> None:
    navigation.add(
        navigation.Entry(
            "Reconcile", "vidima_reconcile:queue", "alert", 25, count=queue.count_waiting, alarms=queue.count_alarms
        )
    )
    slots.thread_panels.add("vidima/reconcile/panel.html", _of_thread, order=10)
    slots.step_panels.add("vidima/reconcile/panel.html", _of_step, order=10)


def _of_thread(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return _panel(request, thread, Doubt.objects.filter(thread=thread))


def _of_step(request: HttpRequest, step: Step) -> dict[str, Any] | None:
    return _panel(request, step.thread, Doubt.objects.filter(thread_id=step.thread_id, step=step.number))


def _panel(request: HttpRequest, thread: Thread, doubts: QuerySet[Doubt]) -> dict[str, Any] | None:
    newest = list(doubts.order_by("-seq")[:_SHOWN])[::-1]
    if not newest:
        return None
    reasons = remarks(thread, [doubt.reason_ref for doubt in newest])
    differing = differing_settlements(thread)
    return {
        "doubts": [(doubt, reasons.get(doubt.reason_ref, ""), differing.get(doubt.seq)) for doubt in newest],
        "alarms": Alarm.objects.sounding().filter(doubt__in=doubts).select_related("doubt__thread"),
        "is_admin": has_role(request, ADMIN),
    }
