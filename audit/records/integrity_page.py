"""The last verification, and the state of the log."""

from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST, require_safe

from audit.integrity.runs import ask_for_verification, counted
from audit.log import tree
from audit.log.checkpoints import SUFFIX, verified_checkpoint
from audit.models import Log, Verification
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.models import Unsealed
from workflow.rules.actors import Actor
from workflow.signing.keys import keyring
from workflow.web.htmx import page_or_part
from workflow.web.roles import AUDITORS, requires

RESULTS_SHOWN = 10


@requires(*AUDITORS)
@require_safe
def integrity(request: HttpRequest) -> HttpResponse:
    recent = list(Verification.objects.order_by("-id")[:RESULTS_SHOWN])
    finished = [each for each in recent if each.finished_at]
    context = {
        "pending": recent[0] if recent and not recent[0].finished_at else None,
        "last": finished[0] if finished else None,
        "counts": counted(finished[0].counts) if finished else [],
        "earlier": finished[1:],
        "waiting": Unsealed.objects.count(),
        "publishes": bool(config().checkpoints),
        **_log(),
    }
    return page_or_part(request, "vidima/audit/records/integrity.html", "vidima/audit/records/result.html", context)


@requires(*AUDITORS)
@require_POST
def verify(request: HttpRequest) -> HttpResponse:
    ask_for_verification(Actor.of(request.user))
    return redirect("vidima_audit:integrity")


@requires(*AUDITORS)
@require_safe
def checkpoint(request: HttpRequest) -> HttpResponse:
    if (note := tree.newest_note()) is None:
        raise Http404
    disposition = f'attachment; filename="vidima{SUFFIX}"'
    return HttpResponse(note, content_type="text/plain; charset=utf-8", headers={"Content-Disposition": disposition})


def _log() -> dict[str, Any]:
    log = Log.objects.filter(id=Log.ID).first()
    try:
        keys = keyring()
        signed = verified_checkpoint(log.note, keys.trusted) if log else None
    except (Refused, Unverified) as fault:
        return {"log_fault": str(fault)}
    return {"log": log, "checkpoint": signed, "key_id": keys.key_id, "earlier_keys": len(keys.trusted) - 1}
