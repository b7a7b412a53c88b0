"""A page of a thread's attempts, with the branches, decisions and other acts that fell among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest

from audit.explorer.story.signatures import Signature, signatures_of
from audit.explorer.story.wording import Wording, wording_of
from review.reconcile.findings import Sides, discrepancies_in
from workflow.definition.graph import NEXT, Graph
from workflow.engine.summaries import error_message
from workflow.models import Call, Event, Step, Thread
from workflow.rules.actors import Actor
from workflow.rules.words import ENDED, Kind
from workflow.web.paging import Page, paginate
from workflow.web.remarks import remarks
from workflow.web.thread_steps import with_calls

# A step's own entry tells these.
_TOLD_BY_STEPS = (Kind.STEP_STARTED, Kind.STEP_FINISHED, Kind.CALL_FINISHED, Kind.GATE_OPENED)
_REMARK_KEYS = ("because_ref", "comment_ref", "reason_ref", "error_ref")


@dataclass(frozen=True)
class Attempt:
    template = "vidima/audit/story/attempt.html"
    at: datetime
    step: Step
    calls: list[Call]
    error: str


@dataclass(frozen=True)
class Branching:
    template = "vidima/audit/story/branching.html"
    at: datetime
    event: Event
    reason: str
    passed_over: list[str]


@dataclass(frozen=True)
class Act:
    template = "vidima/audit/story/act.html"
    at: datetime
    event: Event
    wording: Wording
    remark: str
    signature: Signature | None
    manifest: dict[str, Any] | None  # of the request that it answers
    discrepancies: list[Sides]


def timeline_of(request: HttpRequest, thread: Thread, *, node: str | None, readable: bool) -> dict[str, Any]:
    steps = thread.steps.filter(node=node) if node else thread.steps.all()
    page = paginate(request, steps, ["number"])
    events = [event for event in _events_among(thread, page, steps) if _is_told(event, node)]
    refs = [*map(_remark_ref, events), *(step.error_ref for step in page.rows)]
    texts = remarks(thread, refs) if readable else {}
    signatures = signatures_of([each for each in events if each.kind != Kind.MOVED])
    manifests = _manifests(thread, events)

    entries: list[Attempt | Branching | Act] = []
    for event in events:
        remark = texts.get(_remark_ref(event), "")
        if event.kind == Kind.MOVED:
            entries.append(_branching(thread.definition.graph, event, remark))
        else:
            manifest = manifests.get(event.data.get("opened"))
            signature, discrepancies = signatures.get(event.seq), discrepancies_in(event) if readable else []
            entries.append(Act(event.at, event, wording_of(event), remark, signature, manifest, discrepancies))
    for step, calls in with_calls(thread, page.rows):
        entries.append(Attempt(step.started_at, step, calls, error_message(texts.get(step.error_ref, ""))))
    # The sort is stable, so a move stays ahead of the step that the same commit began.
    return {"page": page, "entries": sorted(entries, key=lambda entry: entry.at)}


def _events_among(thread: Thread, page: Page[Step], steps: QuerySet[Step]) -> QuerySet[Event]:
    events = Event.objects.filter(chain=thread.id).exclude(kind__in=_TOLD_BY_STEPS).order_by("seq")
    if page.previous:
        events = events.filter(at__gt=page.rows[0].started_at)
    if page.next:
        following = steps.filter(number__gt=page.rows[-1].number).order_by("number")[0]
        events = events.filter(at__lte=following.started_at)
    return events


def _is_told(event: Event, node: str | None) -> bool:
    data = event.data
    if node and node not in (data.get("from"), data.get("gate"), data.get("node"), data.get("wait")):
        return False
    if event.kind == Kind.MOVED:
        return data["label"] not in (NEXT, "fork", "map")  # nothing was chosen
    return event.kind != Kind.THREAD_STATUS or data["status"] in ENDED


def _remark_ref(event: Event) -> str | None:
    return next(filter(None, map(event.data.get, _REMARK_KEYS)), None)


def _manifests(thread: Thread, events: Sequence[Event]) -> dict[int | None, dict[str, Any]]:
    seqs = {event.data["opened"] for event in events if "opened" in event.data}
    opened = Event.objects.filter(chain=thread.id, seq__in=seqs, kind=Kind.GATE_OPENED)
    return {event.seq: event.data["manifest"] for event in opened}


def _branching(graph: Graph, event: Event, reason: str) -> Branching:
    source, label = graph.nodes[event.data["from"]], event.data["label"]
    is_told_above = source.gate is not None and Actor(event.actor).is_person  # by the decision and its comment
    passed_over = [other for other in source.edges if other != label] if label in source.edges else []
    return Branching(event.at, event, "" if is_told_above else reason, passed_over)
