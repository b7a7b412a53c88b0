"""The page behind the search box, and the page that erases what a search finds."""

import re
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls.converters import UUIDConverter
from django.views.decorators.http import require_http_methods, require_safe

from audit.customers import MAX_THREADS, Plan, erase_found, plan_erasure
from audit.events import Signer
from audit.scrub import STILL_IN_FILES, scrub
from audit.search.index import catch_up
from audit.search.query import SECONDS_TO_CATCH_UP, excerpts, matching, record_search, with_id
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.models import Thread
from workflow.teams import in_scope
from workflow.text import count_of
from workflow.web.http import typed_text
from workflow.web.pagination import PAGE_SIZE, paginate
from workflow.web.permissions import ADMIN, AUDITORS, THREAD_READERS, has_role_anywhere, requires, signed_in_by
from workflow.web.views.dashboard import previews

_SECONDS_BEFORE_PREVIEW = 15


@requires(*THREAD_READERS)
@require_safe
def search(request: HttpRequest) -> HttpResponse:
    query = request.GET.get("q", "").strip()
    context: dict[str, Any] = {"searched": query, "may_erase": has_role_anywhere(request, ADMIN)}
    if query:
        try:
            context["is_behind"] = not catch_up(seconds=SECONDS_TO_CATCH_UP)
            page = paginate(request, matching(Thread.objects.all(), query), ["-created_at", "-id"])
        except Refused as refusal:
            return render(request, "vidima/search/results.html", context | {"refusal": str(refusal)}, status=400)
        context |= {"page": page, "rows": list(_rows(request, page.rows, query).values())}
    return render(request, "vidima/search/results.html", context)


@requires(*AUDITORS)
@require_safe
def search_ids(request: HttpRequest) -> HttpResponse:
    """For those who may not read content. Whether a word matches would tell them some."""
    query = request.GET.get("q", "").strip()
    rows = [{"thread": thread} for thread in with_id(Thread.objects.all(), query).order_by("-created_at")[:PAGE_SIZE]]
    return render(request, "vidima/search/results.html", {"searched": query, "rows": rows, "ids_only": True})


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def erase(request: HttpRequest) -> HttpResponse:
    query, reason = request.GET.get("q", "").strip(), typed_text(request, "reason")
    context: dict[str, Any] = {"searched": query, "reason": reason, "max_threads": MAX_THREADS}
    try:
        plan = plan_erasure(query, seconds=_SECONDS_BEFORE_PREVIEW)
    except Refused as refusal:
        return render(request, "vidima/search/erase.html", context | {"refusal": str(refusal)}, status=409)
    is_posted, ticked = request.method == "POST", request.POST.getlist("thread")
    chosen = {top.id for top in plan.erasable if not is_posted or str(top.id) in ticked}
    if is_posted:
        signer = Signer(Actor.of(request.user), ADMIN, signed_in_by(request))
        try:
            done = erase_found(query, signer, reason=reason, seen=request.POST.get("seen", ""), chosen=chosen)
        except Refused as refusal:
            if _are_erased(ticked):  # by the first click of a double click
                messages.success(request, "These threads have been erased.")
                return redirect("vidima_audit:retention")
            context["refusal"] = str(refusal)
        else:
            _report(request, done)
            return redirect("vidima_audit:retention")
    # A thread may have called a flow that another team now has.
    rows = _rows(request, [each for each in (*plan.threads, *plan.kept) if in_scope(each.flow)], query)
    context |= {
        "plan": plan,
        "chosen": chosen,
        "erasable": [(rows[top.id], [rows.get(each.id) for each in others]) for top, others in plan.erasable.items()],
        "kept": [(rows[thread.id], why) for thread, why in plan.kept.items()],
    }
    return render(request, "vidima/search/erase.html", context, status=409 if is_posted else 200)


def _are_erased(posted: list[str]) -> bool:
    if not posted or not all(re.fullmatch(UUIDConverter.regex, each) for each in posted):
        return False
    return Thread.objects.filter(id__in=posted, erased_at__isnull=False).count() == len(posted)


def _report(request: HttpRequest, done: Plan) -> None:
    messages.success(request, f"Erased {count_of(len(done.threads), 'thread')}.")
    if left := len(done.kept) + done.more:
        messages.warning(request, f"{count_of(left, 'thread')} could not be erased yet. Search again to see why.")
    if not scrub():
        messages.warning(request, STILL_IN_FILES)


def _rows(request: HttpRequest, threads: list[Thread], query: str) -> dict[UUID, dict[str, Any]]:
    record_search(Actor.of(request.user), threads)
    about, places = previews(threads), excerpts(threads, query)
    return {
        each.id: {"thread": each, "preview": about.get(each.id), "excerpt": places.get(each.id)} for each in threads
    }
