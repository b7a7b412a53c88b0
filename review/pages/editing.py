"""Editing a subject in a form made from its type, and then waiting to see the new version checked."""

from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_safe
from pydantic_core import to_json

from review import decisions
from review.access import own_request, requires_reviewer
from review.dossier import Dossier, dossier_of
from review.models import Request
from review.pages import filters
from review.rounds import next_round
from workflow.definition.codec import Stored
from workflow.definition.editing import edited_part, part_of
from workflow.definition.stored_json import Json
from workflow.engine import content
from workflow.engine.code import code_of
from workflow.errors import Refused
from workflow.rules.decisions import NotOpen
from workflow.web.forms import RevisingForm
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
        form, current = _form(request, review, dossier)
    except Refused as refusal:
        messages.warning(request, str(refusal))
        return redirect(filters.address(request, "request", review))

    digest = request.POST.get("_digest", "") if posted else review.manifest.digest
    comment = typed_text(request, "_comment")
    status = 422
    if form.is_valid():
        how = signed_in_by(request)
        try:
            if to_json(form.revised) == to_json(current):
                raise Refused("Nothing is changed yet.")
            decisions.edit(
                review,
                by=person_in(request),
                subject=Stored(form.revised),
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


def _form(request: HttpRequest, review: Request, dossier: Dossier) -> tuple[RevisingForm, Json]:
    """The form, and the stored value that it edits."""
    if not decisions.gate_of(review).editable:
        raise Refused(f"{review.gate} does not take edits.")
    subject = review.manifest.subject
    if dossier.subject is None or subject.ref is None:
        raise Refused(f"This cannot be edited: {dossier.fault}.")
    flow = code_of(review.thread)
    path, codec = edited_part(flow, review.gate)
    stored = part_of(content.read_json(review.thread_id, subject.ref), path)
    editable = [each[len(path) :] for each in flow.graph.editable_paths(review.gate)]
    posted = request.POST if request.method == "POST" else None
    name = path[-1] if path else subject.field
    return RevisingForm(name, codec, stored, posted, files=request.FILES, editable=editable), stored
