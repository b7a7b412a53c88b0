"""The pages for deciding a review request, editing its subject and viewing its calls, and the panels on threads."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe
from django_htmx.http import HTMX_STOP_POLLING
from pydantic_core import to_json

from review import actions, passkeys
from review.accounts.actions import passkeys_of
from review.actions import decide, gate_of
from review.approvers import Roster
from review.effects import effects_of
from review.evidence import ReviewContent, content_of, next_round, rounds_before, with_comments
from review.items import posted_changes, table_of
from review.models import Decision, ReviewRequest
from review.permissions import own_request, requires_reviewer
from review.ranking import Stake
from review.views import queue
from review.views.queue import GOES_ON
from review.views.repairs import corrections_before
from workflow.actions import bars_at
from workflow.definition.codec import Stored
from workflow.definition.stored_json import Json, plain
from workflow.errors import Refused
from workflow.machine.decisions import NotOpen
from workflow.machine.enums import Actor, Outcome
from workflow.models import Step, Thread
from workflow.runtime.edits import edited_part, part_of
from workflow.store import blobs
from workflow.store.queries import code_of
from workflow.web.formatting import look_of
from workflow.web.forms.edits import RevisingForm
from workflow.web.http import drop_draft, from_htmx, go_to, page_or_part, typed_text
from workflow.web.permissions import has_role, may_read_content, person_in, record_reading, signed_in_by
from workflow.web.views.threads import read_texts, refs_of, sections_of

_ROUNDS_SHOWN = 20


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def request_page(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    person = person_in(request)
    if request.method != "POST":
        return _show(request, review)
    goes_on = "go_on" in request.POST
    signed = request.POST.get("passkey")
    if request.session.get(GOES_ON, False) != goes_on:  # avoid writing the session on every decision
        request.session[GOES_ON] = goes_on
    try:
        signature = passkeys.read_signature(signed, by=person) if signed else None
        decision = decide(
            review, by=person, authenticated=signed_in_by(request), passkey=signature, **_posted_answer(request, review)
        )
    except Refused as refusal:
        status = 409 if isinstance(refusal, NotOpen) else 422
        return _show(request, review, status=status, refusal=str(refusal), typed=typed_text(request, "comment"))
    if decision.outcome == Outcome.EDITED:
        return drop_draft(go_to(request, queue.address(request, "checking", review)), str(review.id))
    if goes_on and (following := queue.next_for(request)):
        messages.success(request, f"{look_of(decision.outcome).word}: {str(review.thread_id)[:8]}. Here is the next.")
        return drop_draft(go_to(request, queue.address(request, "request", following)), str(review.id))
    if gate_of(review).per_item:  # the table changes too
        return go_to(request, queue.address(request, "request", review))
    if from_htmx(request):
        return _show(request, review, answered=True)
    return redirect(queue.address(request, "request", review) + "#decision")


def _show(request: HttpRequest, review: ReviewRequest, *, status: int = 200, **outcome: Any) -> HttpResponse:
    person = person_in(request)
    thread = review.thread
    record_reading(request, "request", thread=str(thread.id))
    content = content_of(review)
    me = Actor.of(person)
    decisions = with_comments(thread, review.decisions.all())
    asks = _asks(review, decisions, me)
    approvers = list(Roster().approvers(review)) if asks else []
    later = None if review.is_open else next_round(review)
    context = {
        "review": review,
        "gate": gate_of(review),
        "content": content,
        "table": table_of(review, content, asks=asks, posted=request.POST),
        **_effects(review),
        "policies": sorted(content.policies, key=lambda shown: plain(shown.value)["allowed"]),  # refusals first
        "stake": Stake.of(review.manifest.risk),
        "decisions": decisions,
        "rounds": rounds_before(review, content),
        "corrections": corrections_before(review),
        "later": later if later and has_role(request, later.role) else None,
        "asks": asks,
        "is_settled": not asks,
        "barred": bars_at(thread, review.gate, review.seq)(me) if asks else None,
        "lacks_passkey": asks and review.manifest.passkey and not passkeys_of(person),
        "offers_changes": Outcome.CHANGES
        in thread.graph_at(seq=None if review.is_open else review.seq).nodes[review.gate].edges,
        "can_claim": person in approvers,
        "colleagues": [each for each in approvers if each != person],
        # htmx replaces only the form, which must keep the digest of the page that is still on the screen.
        "shown_digest": request.POST.get("manifest_digest", "") if from_htmx(request) else review.manifest.digest,
        "goes_on": request.session.get(GOES_ON, False),
        "carried": queue.carried(request),
        "may_read_thread": may_read_content(request),
        "is_review_page": True,
        **outcome,
    }
    return page_or_part(request, "vidima/review/request.html", "vidima/review/decision.html", context, status=status)


def _asks(review: ReviewRequest, decisions: list[tuple[Decision, str]], me: Actor) -> bool:
    return review.is_open and all(decision.actor != me.id for decision, _ in decisions)


def _posted_answer(request: HttpRequest, review: ReviewRequest) -> dict[str, Any]:
    posted = {name: request.POST.get(name, "") for name in ("outcome", "manifest_digest")}
    return posted | {"comment": typed_text(request, "comment"), "items": posted_changes(review, request.POST)}


def _effects(review: ReviewRequest) -> dict[str, Any]:
    found = effects_of(review)
    return {"effects": found, "effects_under_way": any(effect.is_under_way for effect in found)}


@requires_reviewer
@require_POST
def challenge(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Returns the challenge that a passkey must sign for the posted decision."""
    review = own_request(request, request_id)
    try:
        return JsonResponse(passkeys.prepare(review, by=person_in(request), **_posted_answer(request, review)))
    except Refused as refusal:
        return JsonResponse({"refusal": str(refusal)}, status=422)


@requires_reviewer
@require_safe
def standing(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Polled by an open page. The form is not part of it, so a comment that is being typed stays as it is."""
    review = own_request(request, request_id)
    if decisions := with_comments(review.thread, review.decisions.all()):
        record_reading(request, "request", thread=str(review.thread_id))
    context = {
        "review": review,
        "decisions": decisions,
        "is_settled": not _asks(review, decisions, Actor.of(request.user)),
        "is_review_page": True,
    }
    status = 200 if review.is_open else HTMX_STOP_POLLING
    return render(request, "vidima/review/standing.html", context, status=status)


@requires_reviewer
@require_safe
def effects(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Polled by the page of an approved request, until nothing is under way."""
    context = _effects(own_request(request, request_id))
    status = 200 if context["effects_under_way"] else HTMX_STOP_POLLING
    return render(request, "vidima/review/effects_live.html", context, status=status)


@requires_reviewer
@require_safe
def call(request: HttpRequest, request_id: UUID, number: int) -> HttpResponse:
    review = own_request(request, request_id)
    # A reviewer may not read threads, so they see only the calls that this request names.
    if all(number not in origin.calls for origin in review.origins):
        raise Http404
    found = get_object_or_404(review.thread.calls, number=number)
    record_reading(request, "call", thread=str(review.thread_id), call=number)
    context = {
        "review": review,
        "call": found,
        "sections": sections_of(found, read_texts(review.thread, refs_of(found).values())),
    }
    return page_or_part(request, "vidima/review/call.html", "vidima/review/call_texts.html", context)


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def edit(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    posted = request.method == "POST"
    if not review.is_open and not posted:
        return redirect(queue.address(request, "request", review))
    record_reading(request, "request", thread=str(review.thread_id))
    content = content_of(review)
    try:
        form, current = _edit_form(request, review, content)
    except Refused as refusal:
        messages.warning(request, str(refusal))
        return redirect(queue.address(request, "request", review))

    digest = request.POST.get("_digest", "") if posted else review.manifest.digest
    comment = typed_text(request, "_comment")
    status = 422
    if form.is_valid():
        how = signed_in_by(request)
        try:
            if to_json(form.revised) == to_json(current):
                raise Refused("Nothing is changed yet.")
            actions.edit(
                review,
                by=person_in(request),
                subject=Stored(form.revised),
                manifest_digest=digest,
                comment=comment,
                authenticated=how,
            )
            return drop_draft(redirect(queue.address(request, "checking", review)), str(review.id))
        except Refused as refusal:
            form.add_error(None, str(refusal))
            status = 409 if isinstance(refusal, NotOpen) else 422
    context = {
        "review": review,
        "gate": actions.gate_of(review),
        "content": content,
        "form": form,
        "shown_digest": digest,
        "typed": comment,
        "carried": queue.carried(request),
    }
    return render(request, "vidima/review/edit.html", context, status=status if form.errors else 200)


def _edit_form(request: HttpRequest, review: ReviewRequest, content: ReviewContent) -> tuple[RevisingForm, Json]:
    """The form, and the stored value that it edits."""
    if not actions.gate_of(review).editable:
        raise Refused(f"{review.gate} does not take edits.")
    subject = review.manifest.subject
    if content.subject is None or subject.ref is None:
        raise Refused(f"This cannot be edited: {content.fault}.")
    flow = code_of(review.thread)
    path, codec = edited_part(flow, review.gate)
    stored = part_of(blobs.read_json(review.thread_id, subject.ref), path)
    editable = [each[len(path) :] for each in flow.graph.editable_paths(review.gate)]
    posted = request.POST if request.method == "POST" else None
    name = path[-1] if path else subject.field
    return RevisingForm(name, codec, stored, posted, files=request.FILES, editable=editable), stored


@requires_reviewer
@require_safe
def checking(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Redirects to the request for the edited version, as soon as it exists."""
    review = own_request(request, request_id)
    later = review if review.is_open else next_round(review)
    if later and has_role(request, later.role):
        return go_to(request, queue.address(request, "request", later))
    stopped = bool(review.thread.ending) or review.thread.has_ended
    context = {"review": review, "later": later, "stopped": stopped, "carried": queue.carried(request)}
    return page_or_part(request, "vidima/review/checking.html", "vidima/review/checking_live.html", context)


def of_thread(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    newest = list(ReviewRequest.objects.filter(thread=thread).order_by("-seq")[: _ROUNDS_SHOWN + 1])
    if not newest:
        return None
    shown = newest[:_ROUNDS_SHOWN][::-1]
    decisions = with_comments(thread, Decision.objects.filter(request__in=shown))
    rounds = [
        (each, [pair for pair in decisions if pair[0].request_id == each.id], has_role(request, each.role))
        for each in shown
    ]
    return {"rounds": rounds, "left_out": len(newest) > len(shown)}


def of_step(request: HttpRequest, step: Step) -> dict[str, Any] | None:
    review = ReviewRequest.objects.filter(thread_id=step.thread_id, step=step.number).first()
    if review is None:
        return None
    decisions = with_comments(step.thread, review.decisions.all())
    content = content_of(review)
    return {"review": review, "decisions": decisions, "content": content, "table": table_of(review, content)}
