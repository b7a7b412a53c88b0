"""`/failures/`: failed threads by cause, to be retried or cancelled together."""

from datetime import datetime

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_safe

from workflow.batches.orders import CANCEL, RETRY, SECONDS_IN_REQUEST, carry_out, place_order
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.web import reuse
from workflow.web.content_access import open_content
from workflow.web.failure_groups import FailureGroup, failure_groups
from workflow.web.formats import count_of
from workflow.web.roles import OPERATOR, THREAD_READERS, has_role, requires
from workflow.web.thread_lists import of_flow, rows_of
from workflow.web.typed_text import typed_text


@requires(*THREAD_READERS)
@require_safe
def failures(request: HttpRequest) -> HttpResponse:
    flow = request.GET.get("flow", "")
    return render(request, "vidima/operations/failures.html", {"groups": failure_groups(of_flow(flow)), "flow": flow})


@requires(*THREAD_READERS)
@require_safe
def failure(request: HttpRequest, group_id: str) -> HttpResponse:
    group = _group(group_id)
    return _page(request, group) if group else _gone(request)


@requires(OPERATOR)
@require_http_methods(["POST"])
def settle_failure(request: HttpRequest, group_id: str) -> HttpResponse:
    if (group := _group(group_id)) is None:
        return _gone(request)
    verb = request.POST.get("verb", "")
    reason = typed_text(request, "reason")
    try:
        if verb not in ((RETRY, CANCEL) if group.can_retry else (CANCEL,)):
            raise Refused("These threads cannot be retried, since the flow itself chose to fail them.")
        # Only those that had failed when the page was drawn: what came later was not seen, or is a retry's own result.
        ids = list(group.threads().filter(status_since__lte=_seen(request)).values_list("id", flat=True))
        order = place_order(verb, ids, by=Actor.of(request.user), reason=reason)
    except Refused as refusal:
        return _page(request, group, reason=reason, refusal=str(refusal))
    words = ("Retried", "Retrying") if verb == RETRY else ("Cancelled", "Cancelling")
    did = words[0] if carry_out(order, seconds=SECONDS_IN_REQUEST) else words[1]
    reuse.forget()
    messages.success(request, f"{did} {count_of(len(ids), 'thread')}.")
    return redirect("vidima_workflow:dashboard")


def _seen(request: HttpRequest) -> datetime:
    try:
        return datetime.strptime(request.POST.get("seen", ""), "%Y-%m-%dT%H:%M:%S.%f%z")
    except ValueError:
        raise Refused("This form is out of date. Look at the threads, and send it again.") from None


def _group(group_id: str) -> FailureGroup | None:
    return next((group for group in failure_groups(Thread.objects.all()) if group.id == group_id), None)


def _gone(request: HttpRequest) -> HttpResponse:
    messages.info(request, "No thread is left in that group.")
    return redirect("vidima_workflow:failures")


def _page(request: HttpRequest, group: FailureGroup, *, reason: str = "", refusal: str = "") -> HttpResponse:
    open_content(request, "threads")
    context = rows_of(request, group.threads()) | {"group": group, "reason": reason, "refusal": refusal}
    context |= {"may_act": has_role(request, OPERATOR), "seen": group.last_at.isoformat(timespec="microseconds")}
    return render(request, "vidima/operations/failure.html", context, status=422 if refusal else 200)
