"""An admin's pages for patching and forking a thread. Each asks for a value, shows a preview, and then acts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.core import signing
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.utils.safestring import SafeString
from django.views.decorators.http import require_http_methods

from review.evidence import differences
from review.models import ReviewRequest
from workflow.definition.codec import Stored
from workflow.definition.converters import Unstorable
from workflow.definition.graph import PATCH
from workflow.definition.stored_json import Json, labelled
from workflow.errors import FlowError, Refused, Unverified
from workflow.machine.enums import Actor, Kind, Phase
from workflow.machine.patches import path_of, unpack, within
from workflow.machine.repairs import why_no_patch
from workflow.machine.state import ThreadRecord
from workflow.models import Event, Step, Thread
from workflow.repairs import (
    Editable,
    Preview,
    fork_thread,
    patch_thread,
    preview_fork,
    preview_patch,
    state_to_fork,
    state_to_patch,
)
from workflow.runtime.repairs import settable_fields, whole_codec
from workflow.store import blobs
from workflow.store.queries import records
from workflow.text import label
from workflow.web import registry
from workflow.web.formatting import draw
from workflow.web.forms.edits import RevisingForm
from workflow.web.forms.typed import Entry, TypedForm
from workflow.web.http import typed_text
from workflow.web.permissions import ADMIN, has_role, open_content, requires, signed_in_by
from workflow.web.views.threads import read_texts

_CHOICES_SHOWN = 100
_REPAIRS_SHOWN = 20
_KINDS = (Kind.THREAD_PATCHED, Kind.THREAD_FORKED, Kind.FORK_STARTED)

Values = Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What differs between the two pages."""

    verb: str
    editable: Callable[[], Editable]
    preview: Callable[[Values], Preview]
    act: Callable[[Values, int, str], UUID]  # takes the preview's token and the reason; returns the thread to show


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def patch(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread, step = get_object_or_404(Thread, id=thread_id), _step_in(request)
    resting = thread.branches.exclude(path="").exclude(step=None).exclude(phase=Phase.SPLIT)
    if step is None and not thread.erased_at and resting.exists():
        failed = list(resting.filter(phase=Phase.FAILED).values_list("step", flat=True)[:_CHOICES_SHOWN])
        others = resting.exclude(phase=Phase.FAILED).order_by("step").values_list("step", flat=True)
        return _choose_step(request, thread, "patch", [*failed, *others[: _CHOICES_SHOWN - len(failed)]])

    def act(values: Values, seen: int, reason: str) -> UUID:
        by, how = Actor.of(request.user), signed_in_by(request)
        lines = patch_thread(thread.id, values, step=step, seen=seen, by=by, authenticated=how, reason=reason)
        messages.success(request, " ".join(["The state is patched.", *lines]))
        return thread.id

    repair = Repair(
        verb="patch",
        editable=lambda: state_to_patch(thread.id, step=step),
        preview=lambda values: preview_patch(thread.id, values, step=step),
        act=act,
    )
    return _page(request, thread, repair)


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def fork(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread, by = get_object_or_404(Thread, id=thread_id), Actor.of(request.user)
    if (step := _step_in(request)) is None:
        newest = thread.steps.filter(attempt=1).exclude(node=PATCH).order_by("-number")
        return _choose_step(request, thread, "fork", list(newest.values_list("number", flat=True)[:_CHOICES_SHOWN]))

    def act(values: Values, seen: int, reason: str) -> UUID:
        return fork_thread(
            thread.id, step, values, seen=seen, by=by, authenticated=signed_in_by(request), reason=reason
        ).id

    repair = Repair(
        verb="fork",
        editable=lambda: state_to_fork(thread.id, step),
        preview=lambda values: preview_fork(thread.id, step, values, by=by),
        act=act,
    )
    return _page(request, thread, repair)


def _step_in(request: HttpRequest) -> int | None:
    given = request.GET.get("step", "")
    return int(given) if given.isdecimal() and len(given) < 10 else None


def _choose_step(request: HttpRequest, thread: Thread, verb: str, numbers: list[int | None]) -> HttpResponse:
    open_content(request, verb, thread=str(thread.id))
    steps = thread.steps.filter(number__in=[number for number in numbers if number]).order_by("number")
    context = {"thread": thread, "verb": verb, "steps": steps, "is_cut": len(numbers) == _CHOICES_SHOWN}
    return render(request, "vidima/repairs/choose_step.html", context)


def _page(request: HttpRequest, thread: Thread, repair: Repair) -> HttpResponse:
    open_content(request, repair.verb, thread=str(thread.id))
    reason = typed_text(request, "reason")
    context: dict[str, Any] = {"thread": thread, "verb": repair.verb, "reason": reason}
    # The confirmation carries the values that were previewed, so it cannot act on any others.
    salt = f"{__name__}/{request.path}/{_step_in(request)}/{request.user.pk}"
    try:
        if "_previewed" in request.POST:
            stored, seen = _unsigned(request.POST["_previewed"], salt)
            try:
                return redirect("vidima_workflow:thread", repair.act(_as_given(stored), seen, reason))
            except Refused as refusal:
                context["refusal"] = str(refusal)
        else:
            stored = _values_in(request, repair, context)
        if stored is not None:
            preview = repair.preview(_as_given(stored))
            previewed = signing.dumps([stored, preview.token], salt=salt, compress=True)
            context |= {"preview": preview, "changes": list(_changes(preview)), "previewed": previewed}
    except (Refused, FlowError) as refusal:
        context["refusal"] = str(refusal)
    is_bad = request.method == "POST" and (context.get("refusal") or getattr(context.get("form"), "errors", None))
    template = "preview" if "preview" in context else "edit"
    return render(request, f"vidima/repairs/{template}.html", context, status=422 if is_bad else 200)


def _values_in(request: HttpRequest, repair: Repair, context: dict[str, Any]) -> dict[str, Json] | None:
    """The new values in stored form, or None while the admin has yet to give them. Fills the edit page's context."""
    flow, state = repair.editable()
    names = settable_fields(flow, with_inputs=repair.verb == "fork")
    context["fields"] = [(name, draw(labelled(state[name]), name) if name in state else None) for name in names]
    if (name := request.GET.get("field")) not in names:
        return {} if repair.verb == "fork" and "field" not in request.GET else None
    codec, posted = whole_codec(flow.fields[name]), request.POST if request.method == "POST" else None
    form = (
        RevisingForm(name, codec, state[name], posted, files=request.FILES)
        if name in state
        else TypedForm([Entry(name, codec.annotation)], posted, files=request.FILES)
    )
    context |= {"field": name, "form": form}
    if not form.is_valid():
        return None
    try:
        return {name: form.revised if isinstance(form, RevisingForm) else codec.store([form.values[name]])[0]}
    except Unstorable as error:
        raise Refused(f"{label(name)}: {error}.") from None


def _unsigned(previewed: str, salt: str) -> tuple[dict[str, Json] | None, int]:
    try:
        stored, seen = signing.loads(previewed, salt=salt)
    except signing.BadSignature:
        raise Refused("This form is out of date. Open the page again.") from None
    return stored, seen


def _as_given(stored: Mapping[str, Json] | None) -> Values:
    return {name: Stored(value) for name, value in (stored or {}).items()}


def _changes(preview: Preview) -> Iterator[tuple[str, SafeString]]:
    for name, value in preview.changed.items():
        if name in preview.before:
            yield from differences(labelled(preview.before[name]), labelled(value), name, (label(name),))
        else:
            yield label(name), draw(labelled(value), name)


def buttons(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if not has_role(request, ADMIN) or thread.erased_at:
        return None
    (record,) = records(ThreadRecord, Thread.objects.filter(id=thread.id))
    return {"thread": thread, "may_patch": not why_no_patch(record), "may_fork": _may_fork(thread)}


def of_step(request: HttpRequest, step: Step) -> dict[str, Any] | None:
    return {"step": step} if has_role(request, ADMIN) and _may_fork(step.thread) and step.node != PATCH else None


def _may_fork(thread: Thread) -> bool:
    return thread.step_count > 0 and not (thread.erased_at or thread.parent_id)


def of_thread(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    events = list(Event.objects.filter(chain=thread.id, kind__in=_KINDS).order_by("-seq")[:_REPAIRS_SHOWN])[::-1]
    if not events:
        return None
    reasons = read_texts(thread, [event.data.get("reason_ref") for event in events])
    return {"thread": thread, "repairs": [(event, reasons.get(event.data.get("reason_ref"))) for event in events]}


def corrections_before(review: ReviewRequest) -> list[tuple[Event, str, list[tuple[str, Json]]]]:
    """What admins changed before a request, and why. It gives the values that an effect reads beyond the evidence."""
    thread, unseen = review.thread, {name for unlock in review.manifest.unlocks for name in unlock.not_covered}
    earlier = Event.objects.filter(
        chain=thread.id, kind__in=[Kind.THREAD_PATCHED, Kind.THREAD_FORKED], seq__lt=review.seq
    )
    events = [event for event in earlier.order_by("seq") if within(review.place, path_of(event.data.get("place", "")))]
    reasons = read_texts(thread, [event.data["reason_ref"] for event in events])

    def values(event: Event) -> list[tuple[str, Json]]:
        if not (names := unseen.intersection(event.data["fields"])):
            return []
        try:
            changes = unpack(blobs.read(thread.id, event.data.get("patch_ref") or event.data["input_ref"]))
        except Unverified as fault:
            return [(name, f"[not shown: {fault}]") for name in sorted(names)]
        return [(name, labelled(value)) for _, name, value in changes if name in names]

    return [(event, reasons[event.data["reason_ref"]], values(event)) for event in events]


app_name = "vidima_repairs"

urlpatterns = [
    path("<uuid:thread_id>/patch/", patch, name="patch"),
    path("<uuid:thread_id>/fork/", fork, name="fork"),
]

registry.thread_actions.add("vidima/repairs/buttons.html", buttons, order=7)
registry.thread_panels.add("vidima/repairs/panel.html", of_thread, order=29)
registry.step_panels.add("vidima/repairs/step_panel.html", of_step, order=5)
