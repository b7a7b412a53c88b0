"""Two threads side by side."""

import re
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_safe

from audit.explorer.index.paths import order_of
from audit.replay.differences import exactly
from workflow.engine import history
from workflow.errors import Refused, Unverified
from workflow.models import Event, Thread
from workflow.rules.spending import MODEL
from workflow.rules.words import Kind
from workflow.web.content_access import open_content
from workflow.web.remarks import remarks
from workflow.web.roles import AUDITORS, requires
from workflow.web.thread_picture import NodeTotal, node_totals, picture_of
from workflow.web.thread_state import folded_as

_MOVES_COMPARED = 200
_ID_START = re.compile(r"[0-9a-f]{8,32}")


class Move(NamedTuple):
    event: Event
    reason: str


@requires(*AUDITORS)
@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    typed = [text for text in request.GET.getlist("thread") if text.strip()]
    context: dict[str, Any] = {"typed": [*typed, "", ""][:2]}
    try:
        if len(typed) > 2:
            raise Refused(f"Choose two threads to compare, not {len(typed)}.")
        pair = [_find(text) for text in typed]
    except Refused as refusal:
        return render(request, "vidima/audit/story/compare.html", context | {"refusal": refusal}, status=400)
    if len(pair) == 2:
        context |= _side_by_side(pair, open_content(request, "comparison", threads=[str(each.id) for each in pair]))
    return render(request, "vidima/audit/story/compare.html", context)


def _find(text: str) -> Thread:
    """By its id, or by the start of it that lists show."""
    digits = text.strip().lower().replace("-", "")
    if not _ID_START.fullmatch(digits):
        raise Refused("Give a thread's id, or at least its first 8 characters.")
    between = (UUID(digits.ljust(32, "0")), UUID(digits.ljust(32, "f")))
    found = list(Thread.objects.select_related("definition").filter(id__range=between)[:2])
    if len(found) != 1:
        raise Refused(f"{'Several threads have' if found else 'No thread has'} an id that starts with {digits[:8]}.")
    return found[0]


def _side_by_side(pair: list[Thread], readable: bool) -> dict[str, Any]:
    totals = [node_totals(thread) for thread in pair]
    moves = [_moves(thread, readable) for thread in pair]
    visited = dict.fromkeys(move.event.data["to"] for side in moves for move in side)
    nodes = [name for name in {**visited, **totals[0], **totals[1]} if name in totals[0] or name in totals[1]]
    return {
        "pair": pair,
        "readable": readable,
        "pictures": [_picture(thread) for thread in pair],
        "models": [_models(thread) for thread in pair],
        "stand_in": any(thread.calls.filter(stand_in=True).exists() for thread in pair),
        "nodes": [(name, [side.get(name, NodeTotal()) for side in totals]) for name in nodes],
        "moves": _aligned(*moves),
        "moves_cut_at": _MOVES_COMPARED if _MOVES_COMPARED in map(len, moves) else None,
        **(_states(pair) if readable else {}),
    }


def _picture(thread: Thread) -> str:
    story = reverse("vidima_audit:story", args=[thread.id])
    return picture_of(thread, lambda node: f"{story}?node={node}")


def _models(thread: Thread) -> list[tuple[str, str, str]]:
    return sorted(thread.calls.filter(kind=MODEL).values_list("name", "version", "model").distinct())


def _moves(thread: Thread, readable: bool) -> list[Move]:
    """Parallel branches stand in their declared order, so that their timing makes no difference."""
    events = list(Event.objects.filter(chain=thread.id, kind=Kind.MOVED).order_by("seq")[:_MOVES_COMPARED])
    events.sort(key=lambda event: order_of(event.data))
    reasons = remarks(thread, [event.data["because_ref"] for event in events]) if readable else {}
    return [Move(event, reasons.get(event.data["because_ref"], "")) for event in events]


def _aligned(left: list[Move], right: list[Move]) -> list[tuple[bool, tuple[Move | None, ...]]]:
    """Rows of whether the two agree, and the move of each."""
    ours, theirs = (
        [(move.event.data["from"], move.event.data["label"], move.event.data["to"]) for move in side]
        for side in (left, right)
    )
    changes = SequenceMatcher(a=ours, b=theirs, autojunk=False).get_opcodes()
    return [
        (verb == "equal", row)
        for verb, start, end, other_start, other_end in changes
        for row in zip_longest(left[start:end], right[other_start:other_end])
    ]


def _states(pair: list[Thread]) -> dict[str, Any]:
    try:
        left, right = (history.state_of(thread) for thread in pair)
    except Unverified as fault:
        return {"fault": str(fault)}
    values = {name: (left.get(name), right.get(name)) for name in left | right}
    same = [name for name in left if name in right and exactly(left[name]) == exactly(right[name])]
    return {
        "differing": [
            (
                name,
                [
                    (value, folded_as(value), thread, name in state)
                    for value, thread, state in zip(both, pair, (left, right), strict=True)
                ],
            )
            for name, both in values.items()
            if name not in same
        ],
        "same": same,
    }
