"""Pages for evidence and retention: a thread's record, holds and erasure, verification, and retention periods."""

from collections.abc import Callable
from itertools import islice
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from audit.bundles import checkpoint_covering, download_bundle
from audit.enums import AuditKind
from audit.events import Signer
from audit.integrity.database import labelled_counts, request_verification
from audit.log import sealer
from audit.log.checkpoints import verified_checkpoint
from audit.models import Hold, Leaf, Log, Tombstone, Verification
from audit.retention import (
    due_threads,
    erase_thread,
    erasure_refusal,
    hold_seq,
    is_held,
    periods_of_all_flows,
    place_hold,
    release_hold,
    unerased_forks,
)
from audit.scrub import scrub
from audit.views.evidence import downloaded_checkpoints
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor, Kind
from workflow.models import Event, Thread
from workflow.signing.keys import keyring
from workflow.store.blobs import content_of
from workflow.store.call_tree import descendants
from workflow.teams import current_scope
from workflow.web.http import page_or_part, typed_text
from workflow.web.pagination import PAGE_SIZE, paginate
from workflow.web.permissions import ADMIN, AUDITORS, has_role, may_read_content, open_content, requires, signed_in_by
from workflow.web.views.threads import read_texts

ACTIONS: dict[str, Callable[..., object]] = {"erase": erase_thread, "hold": place_hold, "release": release_hold}
RESULTS_SHOWN = 10
ACTION_LABELS: dict[str, str] = {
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
    events = list(Event.objects.filter(chain=thread_id, kind__in=ACTION_LABELS).order_by("seq"))
    readable = events and open_content(request, "record", thread=str(thread_id))
    reasons = read_texts(thread, [event.data["reason_ref"] for event in events]) if readable else {}
    checkpoint = checkpoint_covering(thread) if has_role(request, *AUDITORS) else None
    context = {
        "thread": thread,
        "checkpoint": checkpoint or "",
        "leaf": Leaf.objects.filter(chain=thread_id).order_by("seq").last(),
        "content": content_of(thread_id),
        "acts": [(ACTION_LABELS[event.kind], event, reasons.get(event.data["reason_ref"])) for event in events],
        "held": is_held(thread_id),
        "not_erasable": erasure_refusal(thread),
        "is_admin": has_role(request, ADMIN),
        "is_auditor": has_role(request, *AUDITORS),
        "may_read_content": may_read_content(request),
    }
    return render(request, "vidima/audit/records/record.html", context)


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def confirm_action(request: HttpRequest, thread_id: UUID, verb: str) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    reason = typed_text(request, "reason")
    impossible = refusal = erasure_refusal(thread) if verb == "erase" else None
    if request.method == "POST":
        signer = Signer(Actor.of(request.user), ADMIN, signed_in_by(request))
        seen = {"seen": request.POST.get("hold", "")} if verb == "release" else {}
        try:
            ACTIONS[verb](thread_id, signer, reason=reason, **seen)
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
        "forks": unerased_forks(thread),
        "content": content_of(thread_id),
        "hold": hold_seq(thread_id) or 0,
        "below": descendants(thread_id).filter(erased_at=None).count(),
    }
    return render(
        request, "vidima/audit/records/confirm.html", context, status=409 if request.method == "POST" else 200
    )


@requires(*AUDITORS)
@require_POST
def bundle(request: HttpRequest, thread_id: UUID) -> HttpResponseBase:
    get_object_or_404(Thread, id=thread_id)
    content = may_read_content(request) and "without_content" not in request.POST
    try:
        shown, kept = typed_text(request, "checkpoint"), downloaded_checkpoints(request)
        how = signed_in_by(request)
        return download_bundle(request, thread_id, authenticated=how, content=content, shown=shown, kept=kept)
    except Refused as refusal:
        messages.error(request, str(refusal))
        return redirect("vidima_audit:record", thread_id)


@requires(*AUDITORS, ADMIN)
@require_safe
def retention(request: HttpRequest) -> HttpResponse:
    tombstones = paginate(request, Tombstone.objects.all(), ["-seq"], name="tombstones")
    expiries = Event.objects.filter(chain=INSTALLATION, seq__in=[each.seq for each in tombstones.rows])
    context: dict[str, Any] = {
        "holds": paginate(request, Hold.objects.select_related("thread"), ["-since", "-thread_id"], name="holds"),
        "tombstones": tombstones,
        "expiries": expiries.order_by("-seq"),
    }
    try:
        context["periods"] = periods_of_all_flows()
        if "dry_run" in request.GET:
            due = list(islice(due_threads(), PAGE_SIZE + 1))
            context |= {"dry_run": True, "due": due[:PAGE_SIZE], "more_due": len(due) > PAGE_SIZE}
    except Refused as refusal:
        context["fault"] = str(refusal)
    return render(request, "vidima/audit/records/retention.html", context)


@requires(*AUDITORS)
@require_safe
def integrity(request: HttpRequest) -> HttpResponse:
    recent = list(Verification.objects.order_by("-id")[:RESULTS_SHOWN])
    finished = [each for each in recent if each.finished_at]
    context = {
        "pending": recent[0] if recent and not recent[0].finished_at else None,
        "last": finished[0] if finished else None,
        "counts": labelled_counts(finished[0].counts) if finished else [],
        "earlier": finished[1:],
        "sees_all_teams": current_scope() is None,  # a fault or a count may be of any team
        "waiting": sealer.unsealed_chains(),
        "publishes": bool(config().checkpoints),
        **_log(),
    }
    return page_or_part(request, "vidima/audit/records/integrity.html", "vidima/audit/records/result.html", context)


@requires(*AUDITORS)
@require_POST
def verify(request: HttpRequest) -> HttpResponse:
    request_verification(Actor.of(request.user))
    return redirect("vidima_audit:integrity")


def _log() -> dict[str, Any]:
    log = Log.objects.filter(id=Log.ID).first()
    try:
        keys = keyring()
        signed = verified_checkpoint(log.note, keys.trusted) if log else None
    except (Refused, Unverified) as fault:
        return {"log_fault": str(fault)}
    return {"log": log, "checkpoint": signed, "key_id": keys.key_id, "earlier_keys": len(keys.trusted) - 1}


def thread_button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    is_auditor, is_admin = has_role(request, *AUDITORS), has_role(request, ADMIN)
    return {"thread": thread, "is_auditor": is_auditor} if is_auditor or is_admin else None


def thread_notices(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    hold = Hold.objects.filter(thread=thread).first()
    erasure = Event.objects.filter(chain=thread.id, kind=Kind.THREAD_ERASED).first() if thread.erased_at else None
    return {"hold": hold, "erasure": erasure} if hold or erasure else None


def tombstone(request: HttpRequest, thread_id: UUID) -> dict[str, Any] | None:
    seq = Tombstone.objects.filter(chain=thread_id).values("seq")
    expiry = Event.objects.filter(chain=INSTALLATION, seq__in=seq).first()
    if expiry is None:
        return None
    return {"expiry": expiry, "leaf": Leaf.objects.filter(chain=thread_id).order_by("seq").last()}
