"""A thread's timeline page, and the page that explains one branch that it took."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode
from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_safe

from audit.enums import AuditKind
from audit.integrity.database import was_enrolled
from audit.models import Tombstone
from audit.verifier.history import statement_in
from review.reconcile.actions import Sides, discrepancies_in
from workflow.definition.graph import NEXT, Graph
from workflow.errors import Refused, Unverified
from workflow.machine import forks, patches, repairs
from workflow.machine.budgets import MODEL
from workflow.machine.enums import ENDED, Actor, Answer, Kind
from workflow.machine.moves import LABEL as MOVE_LABEL
from workflow.machine.patches import ROOT, Fold, moves_of, path_of, precedes, within
from workflow.machine.wording import sentence
from workflow.models import Call, Event, Step, Thread
from workflow.serializers import error_message
from workflow.signing import passkeys
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import Statement
from workflow.signing.keys import Trusted, keyring
from workflow.store.queries import stored_patches
from workflow.text import fact_values, label
from workflow.web.formatting import Look, look_of
from workflow.web.pagination import Page, paginate
from workflow.web.permissions import AUDITORS, has_role, requires
from workflow.web.views.threads import explain, open_thread, picture_of, read_texts, state_card, with_calls

_MAX_SOURCE_STEPS = 50
_PROBES = {"found": "The probe found the effect", "nothing": "The probe found nothing", "error": "The probe failed"}
_SETTLED: dict[str, str] = {
    Answer.HAPPENED: "Settled as having happened",
    Answer.RUN_AGAIN: "Settled as not having happened, to run again",
    Answer.GIVE_UP: "Given up",
    Answer.PROBE: "Settled by its probe",
}
# Shown in the step's entry, not separately.
_STEP_EVENTS = (Kind.STEP_STARTED, Kind.STEP_FINISHED, Kind.CALL_FINISHED, Kind.GATE_OPENED)
_REMARK_KEYS = ("because_ref", "comment_ref", "reason_ref", "error_ref")
_FACTS_SHOWN = 12


@dataclass(frozen=True)
class Signature:
    statement: Statement | None = None  # None if the signature is invalid
    by_passkey: bool = False
    fault: str = ""


class Wording(NamedTuple):
    look: Look
    names_actor: bool = True


_PLAIN: dict[str, Wording] = {
    Kind.THREAD_STARTED: Wording(Look("Started", "running", "plain")),
    Kind.THREAD_CANCELLED: Wording(Look("Cancellation requested", "stopped", "plain")),
    Kind.THREAD_RETRIED: Wording(Look("Retried", "again", "info")),
    Kind.THREAD_PATCHED: Wording(Look("State patched", "tool", "warn")),
    Kind.THREAD_FORKED: Wording(Look("Started as a fork", "threads", "info")),
    Kind.FORK_STARTED: Wording(Look("Forked", "threads", "info")),
    Kind.THREAD_RESTORED: Wording(Look("Restored from a backup", "again", "alarm")),
    Kind.THREAD_ERASED: Wording(Look("Content erased", "stopped", "plain")),
    AuditKind.HOLD_PLACED: Wording(Look("Put on legal hold", "shield", "warn")),
    AuditKind.HOLD_RELEASED: Wording(Look("Released from legal hold", "shield", "plain")),
    Kind.BUDGET_RAISED: Wording(Look("Budget raised", "plus", "info")),
    Kind.VALUE_SENT: Wording(Look("A value was sent", "inbox", "info")),
    Kind.CHILD_STARTED: Wording(Look("Called a flow", "flow", "info"), False),
    Kind.CHILD_CANCELLED: Wording(Look("Asked its child to stop and undo", "stopped", "plain"), False),
    Kind.CHILD_RETRIED: Wording(Look("Retried its child", "again", "info"), False),
    Kind.CHILD_RESUMED: Wording(Look("Its child was retried", "again", "info")),
    Kind.GATE_WITHDRAWN: Wording(Look("The request was withdrawn", "stopped", "plain"), False),
    Kind.STEP_LATE: Wording(Look("A result came late, and changed nothing", "clock", "warn"), False),
    Kind.EFFECT_UNKNOWN: Wording(Look("Held for reconciliation", "alert", "alarm"), False),
    Kind.EFFECT_PROBE_ASKED: Wording(Look("A probe was requested", "info", "plain")),
    Kind.EFFECT_ALARM_CLEARED: Wording(Look("The alarm was cleared", "check", "plain")),
    Kind.EFFECT_ALARM: Wording(Look("An effect reported success after it was settled", "alert", "bad"), False),
}


@dataclass(frozen=True)
class AttemptEntry:
    template = "vidima/audit/timeline/attempt.html"
    at: datetime
    step: Step
    calls: list[Call]
    error: str


@dataclass(frozen=True)
class BranchEntry:
    template = "vidima/audit/timeline/branch_entry.html"
    at: datetime
    event: Event
    reason: str
    not_taken: list[str]


@dataclass(frozen=True)
class EventEntry:
    template = "vidima/audit/timeline/event.html"
    at: datetime
    event: Event
    wording: Wording
    remark: str
    signature: Signature | None
    manifest: dict[str, Any] | None  # of the request that it answers
    discrepancies: list[Sides]

    @property
    def renamed(self) -> list[str]:
        return [f"{was} to {now}" for was, now in self.event.data.get("renamed", {}).items()]


@requires(*AUDITORS)
@require_safe
def timeline(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    if Tombstone.objects.filter(chain=thread_id).exists():
        return redirect("vidima_audit:record", thread_id)  # that page shows the tombstone
    thread, head = open_thread(request, thread_id, "story")  # the name that the access log stores
    node = request.GET.get("node")
    if node not in thread.definition.graph.nodes:
        node = None
    context = {
        "node": node,
        "picture": picture_of(thread, lambda name: f"?{urlencode({'node': name})}"),
        "facts": list(fact_values(thread.facts))[:_FACTS_SHOWN] if head["readable"] else [],
        **_entries(request, thread, node=node, readable=head["readable"]),
    }
    return render(request, "vidima/audit/timeline/timeline.html", head | context)


def thread_tabs(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return {"thread": thread} if has_role(request, *AUDITORS) else None


def _entries(request: HttpRequest, thread: Thread, *, node: str | None, readable: bool) -> dict[str, Any]:
    steps = thread.steps.filter(node=node) if node else thread.steps.all()
    page = paginate(request, steps, ["number"])
    events = [event for event in _events_among(thread, page, steps) if _is_shown(event, node)]
    refs = [*map(_remark_ref, events), *(step.error_ref for step in page.rows)]
    texts = read_texts(thread, refs) if readable else {}
    signatures = signatures_of([each for each in events if each.kind != Kind.MOVED])
    manifests = _manifests(thread, events)

    entries: list[AttemptEntry | BranchEntry | EventEntry] = []
    for event in events:
        remark = sentence(event.data.get("because", ""), texts.get(_remark_ref(event), "")) if readable else ""
        if event.kind == Kind.MOVED:
            entries.append(_branch_entry(thread.graph_at(seq=event.seq), event, remark))
        else:
            manifest = manifests.get(event.data.get("opened"))
            signature, discrepancies = signatures.get(event.seq), discrepancies_in(event) if readable else []
            entries.append(EventEntry(event.at, event, _wording(event), remark, signature, manifest, discrepancies))
    for step, calls in with_calls(thread, page.rows):
        entries.append(AttemptEntry(step.started_at, step, calls, error_message(texts.get(step.error_ref, ""))))
    # The sort is stable, so a move stays ahead of the step that the same commit began.
    return {"page": page, "entries": sorted(entries, key=lambda entry: (entry.at, not _is_thread_move(entry)))}


def _is_thread_move(entry: object) -> bool:
    """Its event is written after the withdrawals and edges that it causes, and is shown before them."""
    return isinstance(entry, EventEntry) and entry.event.kind == Kind.THREAD_MOVED


def _events_among(thread: Thread, page: Page[Step], steps: QuerySet[Step]) -> QuerySet[Event]:
    events = Event.objects.filter(chain=thread.id).exclude(kind__in=_STEP_EVENTS).order_by("seq")
    if page.previous:
        events = events.filter(at__gt=page.rows[0].started_at)
    if page.next:
        following = steps.filter(number__gt=page.rows[-1].number).order_by("number")[0]
        events = events.filter(at__lte=following.started_at)
    return events


def _is_shown(event: Event, node: str | None) -> bool:
    data = event.data
    if node and node not in (data.get("from"), data.get("gate"), data.get("node"), data.get("wait")):
        return False
    if event.kind == Kind.MOVED:
        return data["label"] not in (NEXT, "fork", "map", forks.LABEL, repairs.LABEL)  # no edge was chosen
    return event.kind != Kind.THREAD_STATUS or data["status"] in ENDED


def _remark_ref(event: Event) -> str | None:
    return next(filter(None, map(event.data.get, _REMARK_KEYS)), None)


def _manifests(thread: Thread, events: Sequence[Event]) -> dict[int | None, dict[str, Any]]:
    seqs = {event.data["opened"] for event in events if "opened" in event.data}
    opened = Event.objects.filter(chain=thread.id, seq__in=seqs, kind=Kind.GATE_OPENED)
    return {event.seq: event.data["manifest"] for event in opened}


def _branch_entry(graph: Graph, event: Event, reason: str) -> BranchEntry:
    source, label = graph.nodes.get(event.data["from"]), event.data["label"]
    if source is None or label == MOVE_LABEL:
        return BranchEntry(event.at, event, reason, [])
    is_shown_above = source.gate is not None and Actor(event.actor).is_person  # the decision's entry has the comment
    not_taken = [other for other in source.edges if other != label] if label in source.edges else []
    return BranchEntry(event.at, event, "" if is_shown_above else reason, not_taken)


def _wording(event: Event) -> Wording:
    data = event.data
    match event.kind:
        case Kind.GATE_DECIDED:
            return Wording(look_of(data["outcome"]), names_actor=bool(data.get("envelope")))
        case Kind.GATE_VOTED:
            return Wording(look_of(data["outcome"])._replace(word="Approved, short of a quorum,"))
        case Kind.THREAD_STATUS:
            return Wording(look_of(data["status"]), False)
        case Kind.THREAD_MOVED:
            return Wording(Look(f"Moved from version {data['from_version']} to {data['version']}", "flow", "info"))
        case Kind.THREAD_UPGRADED:
            return Wording(Look(f"Upgraded to changed code of version {data['version']}", "flow", "plain"), False)
        case Kind.CHILD_ENDED:
            return Wording(look_of(data["status"])._replace(word=f"Its child ended as {data['status']}"), False)
        case Kind.EFFECT_PROBED:
            return Wording(Look(_PROBES[data["found"]], "info", "plain"), False)
        case Kind.EFFECT_SETTLED if data.get("differs"):
            return Wording(Look("Settled as having happened, but not as approved,", "alert", "warn"))
        case Kind.EFFECT_SETTLED:
            return Wording(Look(_SETTLED[data["answer"]], "shield", "info"), data["answer"] != Answer.PROBE)
    return _PLAIN.get(event.kind) or Wording(Look(label(event.kind.replace(".", "_")), "info", "plain"))


def signatures_of(events: Sequence[Event]) -> dict[int, Signature | None]:
    """Check one thread's events against the trusted keys, by seq. None for an event that needs no signature."""
    if not events:
        return {}
    wanted = {seq for event in events for seq in (event.seq - 1, event.data.get("opened")) if seq}
    near = {event.seq: event for event in Event.objects.filter(chain=events[0].chain, seq__in=wanted)}
    try:
        trusted = keyring().trusted
    except Refused:  # the keys cannot be read, so none is trusted
        trusted = {}
    return {event.seq: _signature(event, near, trusted) for event in events}


def _signature(event: Event, near: dict[int, Event], trusted: Trusted) -> Signature | None:
    record = event.record()
    previous = near.get(event.seq - 1)
    try:
        statement = statement_in(record, previous.hash if previous else "", trusted)
        if statement is None:
            return None
        if "manifest" in statement:
            opened = near.get(event.data.get("opened"))
            if opened is None or digest_of(opened.data.get("manifest")) != statement["manifest"]:
                raise Unverified("the request on record is not the one that was signed")
        return Signature(statement, by_passkey=_has_passkey(statement))
    except Unverified as fault:
        return Signature(fault=str(fault))


def _has_passkey(statement: Statement) -> bool:
    assertion = passkeys.check_statement(statement)
    if assertion is None:
        return False
    if not was_enrolled(assertion, statement["actor"]):
        raise Unverified("the passkey is not one that this person enrolled")
    return True


@requires(*AUDITORS)
@require_safe
def branch(request: HttpRequest, thread_id: UUID, seq: int) -> HttpResponse:
    event = get_object_or_404(Event, chain=thread_id, seq=seq, kind=Kind.MOVED)
    thread, head = open_thread(request, thread_id, "branch", seq=seq)
    move, graph = event.data, thread.graph_at(seq=seq)
    source = graph.nodes.get(move["from"])
    context: dict[str, Any] = {"event": event, "move": move, "ways": list(source.ways_out()) if source else []}
    try:
        fold = _state_after(thread, move, seq)
    except Unverified as fault:
        fold = Fold(patches.ROOT)
        context["fault"] = str(fault)
    if head["readable"]:
        context["reason"] = explain(thread, [event])[event.seq]
        context["state"] = state_card(graph, fold.values)
    return render(request, "vidima/audit/timeline/branch.html", head | context | _source_calls(thread, move, fold))


def _state_after(thread: Thread, move: dict[str, Any], seq: int) -> Fold:
    if thread.erased_at:
        return Fold(ROOT)
    place = move.get("undoes", move["place"])
    moves = [each for each in moves_of(thread) if each.seq < seq]
    patches = stored_patches(thread.id, thread.input_ref, seen_from=place, moves=moves)
    # A join has its fork's place, and sees the writes of all that fork's branches.
    joined = move["label"] == "join"
    seen = (
        patch
        for patch in patches
        if patch.place in (place, f"{place}+")
        or precedes(patch.place, place)
        or (joined and within(patch.place, place))
    )
    return Fold(path_of(place), seen)


def _source_calls(thread: Thread, move: dict[str, Any], fold: Fold) -> dict[str, Any]:
    """The model calls of the steps that wrote the state. After erasure, those of the latest steps."""
    wrote: dict[int, list[str]] = {}
    for field, writers in fold.writers.items():
        for number in writers:
            wrote.setdefault(number, []).append(field)
    calls = thread.calls.filter(kind=MODEL)
    last = move["step"] or 0
    calls = (
        calls.filter(step__in=sorted({*wrote, last})[-_MAX_SOURCE_STEPS:]) if wrote else calls.filter(step__lte=last)
    )
    newest = list(calls.order_by("-number")[:_MAX_SOURCE_STEPS])
    nodes = dict(thread.steps.filter(number__in={call.step for call in newest}).values_list("number", "node"))
    return {"behind": [(call, nodes.get(call.step), wrote.get(call.step, [])) for call in newest], "is_exact": wrote}
