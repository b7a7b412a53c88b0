"""Editing a subject in a form made from its type, and then waiting to see the new version checked."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_safe

from review import decisions
from review.access import own_request, requires_reviewer
from review.dossier import Dossier, dossier_of
from review.models import Request
from review.pages import filters
from review.rounds import next_round
from workflow.engine.code import code_of
from workflow.errors import Refused
from workflow.rules.decisions import NotOpen
from workflow.web.forms import Entry, TypedForm
from workflow.web.htmx import go_to, page_or_part
from workflow.web.roles import has_role, person_in
from workflow.web.signing_in import signed_in_by
from workflow.web.typed_text import typed_text


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def edit(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    posted = request.method == "POST"
    if not review.is_open and not posted:
        return redirect(filters.address(request, "request", review))
    dossier = dossier_of(review)
    try:
        entry, current = _subject(review, dossier)
    except Refused as refusal:
        messages.warning(request, str(refusal))
        return redirect(filters.address(request, "request", review))

    form = TypedForm([entry], request.POST if posted else None, initial={entry.name: current})
    digest = request.POST.get("_digest", "") if posted else review.manifest.digest
    comment = typed_text(request, "_comment")
    status = 422
    if form.is_valid():
        subject = form.values[entry.name]
        how = signed_in_by(request)
        try:
            if subject == current:
                raise Refused("Nothing is changed yet.")
            decisions.edit(
                review,
                by=person_in(request),
                subject=subject,
                manifest_digest=digest,
                comment=comment,
                authenticated=how,
            )
            return redirect(filters.address(request, "checking", review))
        except Refused as refusal:
            form.add_error(None, str(refusal))
            status = 409 if isinstance(refusal, NotOpen) else 422
    context = {
        "review": review,
        "gate": decisions.gate_of(review),
        "dossier": dossier,
        "form": form,
        "shown_digest": digest,
        "typed": comment,
        "carried": filters.carried(request),
    }
    return render(request, "vidima/review/edit.html", context, status=status if form.errors else 200)


@requires_reviewer
@require_safe
def checking(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Leads on to the request for the edited version, as soon as there is one."""
    review = own_request(request, request_id)
    later = review if review.is_open else next_round(review)
    if later and has_role(request, later.role):
        return go_to(request, filters.address(request, "request", later))
    stopped = bool(review.thread.ending) or review.thread.has_ended
    context = {"review": review, "later": later, "stopped": stopped, "carried": filters.carried(request)}
    return page_or_part(request, "vidima/review/checking.html", "vidima/review/checking_live.html", context)


def _subject(review: Request, dossier: Dossier) -> tuple[Entry, Any]:
    if not decisions.gate_of(review).editable:
        raise Refused(f"{review.gate} does not take edits.")
    if dossier.subject is None:
        raise Refused(f"This cannot be edited: {dossier.fault}.")
    field = code_of(review.thread).fields[dossier.subject.field]
    return Entry(field.name, field.annotation), field.codec.decode([dossier.subject.value])[0]
