"""One edge that a thread took: why, from what state, and which models' work that state was."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from workflow.engine.history import stored_patches
from workflow.errors import Unverified
from workflow.models import Event, Thread
from workflow.rules import places
from workflow.rules.patches import Fold
from workflow.rules.spending import MODEL
from workflow.rules.words import Kind
from workflow.web.remarks import remarks
from workflow.web.roles import AUDITORS, requires
from workflow.web.thread_head import open_thread
from workflow.web.thread_state import state_card

_STEPS_BEHIND = 50


@requires(*AUDITORS)
@require_safe
def branch(request: HttpRequest, thread_id: UUID, seq: int) -> HttpResponse:
    event = get_object_or_404(Event, chain=thread_id, seq=seq, kind=Kind.MOVED)
    thread, head = open_thread(request, thread_id, "branch", seq=seq)
    move, graph = event.data, thread.definition.graph
    context: dict[str, Any] = {"event": event, "move": move, "ways": list(graph.nodes[move["from"]].ways_out())}
    try:
        fold = _state_after(thread, move)
    except Unverified as fault:
        fold = Fold(places.ROOT)
        context["fault"] = str(fault)
    if head["readable"]:
        context["reason"] = remarks(thread, [move["because_ref"]]).get(move["because_ref"])
        context["state"] = state_card(graph, fold.values)
    return render(request, "vidima/audit/story/branch.html", head | context | _behind(thread, move, fold))


def _state_after(thread: Thread, move: dict[str, Any]) -> Fold:
    if thread.erased_at:
        return Fold(places.ROOT)
    place = move["place"]
    patches = stored_patches(thread.id, thread.input_ref, seen_from=place)
    # A join leaves from its fork's place, once that fork's branches have all written.
    joined = move["label"] == "join"
    seen = (
        patch
        for patch in patches
        if patch.place == place or places.precedes(patch.place, place) or (joined and places.within(patch.place, place))
    )
    return Fold(places.path_of(place), seen)


def _behind(thread: Thread, move: dict[str, Any], fold: Fold) -> dict[str, Any]:
    """The model calls of the steps that the state's values come from. Once those are erased, of the latest steps."""
    wrote: dict[int, list[str]] = {}
    for field, writers in fold.writers.items():
        for number in writers:
            wrote.setdefault(number, []).append(field)
    calls = thread.calls.filter(kind=MODEL)
    last = move["step"] or 0
    calls = calls.filter(step__in=sorted({*wrote, last})[-_STEPS_BEHIND:]) if wrote else calls.filter(step__lte=last)
    newest = list(calls.order_by("-number")[:_STEPS_BEHIND])
    nodes = dict(thread.steps.filter(number__in={call.step for call in newest}).values_list("number", "node"))
    return {"behind": [(call, nodes.get(call.step), wrote.get(call.step, [])) for call in newest], "is_exact": wrote}
