"""What has become of one thread's record: sealed, held, erased or expired."""

from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from audit.kinds import AuditKind
from audit.models import Leaf
from audit.records.panels import tombstone
from audit.retention.erasing import content_of, why_not_erasable
from audit.retention.holds import is_held
from workflow.models import Event, Thread
from workflow.rules.words import Kind
from workflow.web.content_access import may_read_content, open_content
from workflow.web.remarks import remarks
from workflow.web.roles import ADMIN, AUDITORS, has_role, requires

DID: dict[str, str] = {
    AuditKind.HOLD_PLACED: "Put on legal hold",
    AuditKind.HOLD_RELEASED: "Released from hold",
    Kind.THREAD_ERASED: "Content erased",
}


@requires(*AUDITORS, ADMIN)
@require_safe
def record(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    if expired := tombstone(request, thread_id):
        return render(request, "vidima/audit/records/expired.html", expired)
    thread = get_object_or_404(Thread, id=thread_id)
    events = list(Event.objects.filter(chain=thread_id, kind__in=DID).order_by("seq"))
    readable = events and open_content(request, "record", thread=str(thread_id))
    reasons = remarks(thread, [event.data["reason_ref"] for event in events]) if readable else {}
    context = {
        "thread": thread,
        "leaf": Leaf.objects.filter(chain=thread_id).order_by("seq").last(),
        "content": content_of(thread_id),
        "acts": [(DID[event.kind], event, reasons.get(event.data["reason_ref"])) for event in events],
        "held": is_held(thread_id),
        "not_erasable": why_not_erasable(thread),
        "is_admin": has_role(request, ADMIN),
        "is_auditor": has_role(request, *AUDITORS),
        "may_read_content": may_read_content(request),
    }
    return render(request, "vidima/audit/records/record.html", context)
