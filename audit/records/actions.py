"""The buttons on a thread's record."""

from collections.abc import Callable
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from audit.bundles.downloading import download_bundle
from audit.retention.erasing import content_of, erase_thread, why_not_erasable
from audit.retention.holds import place_hold, placing_of, release_hold
from audit.retention.scrubbing import scrub
from audit.signed_events import Signer
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.web.content_access import may_read_content
from workflow.web.roles import ADMIN, AUDITORS, requires
from workflow.web.signing_in import signed_in_by
from workflow.web.typed_text import typed_text

ACTS: dict[str, Callable[..., object]] = {"erase": erase_thread, "hold": place_hold, "release": release_hold}


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def act(request: HttpRequest, thread_id: UUID, verb: str) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    reason = typed_text(request, "reason")
    impossible = refusal = why_not_erasable(thread) if verb == "erase" else None
    if request.method == "POST":
        signer = Signer(Actor.of(request.user), ADMIN, signed_in_by(request))
        seen = {"seen": request.POST.get("hold", "")} if verb == "release" else {}
        try:
            ACTS[verb](thread_id, signer, reason=reason, **seen)
        except Refused as error:
            refusal = str(error)
        else:
            scrub()
            return redirect("vidima_audit:record", thread_id)
    context = {
        "thread": thread,
        "verb": verb,
        "reason": reason,
        "refusal": refusal,
        "possible": not impossible,
        "content": content_of(thread_id),
        "hold": placing_of(thread_id) or 0,
    }
    return render(request, "vidima/audit/records/act.html", context, status=409 if request.method == "POST" else 200)


@requires(*AUDITORS)
@require_POST
def bundle(request: HttpRequest, thread_id: UUID) -> HttpResponseBase:
    get_object_or_404(Thread, id=thread_id)
    content = may_read_content(request) and "without_content" not in request.POST
    try:
        return download_bundle(request, thread_id, authenticated=signed_in_by(request), content=content)
    except Refused as refusal:
        messages.error(request, str(refusal))
        return redirect("vidima_audit:record", thread_id)
