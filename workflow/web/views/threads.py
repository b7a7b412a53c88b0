"""The pages of a thread and of a step: status, path, graph, steps, calls and state. Audit pages reuse their parts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Q, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.utils.safestring import SafeString, mark_safe
from django.views.decorators.http import require_safe
from pydantic_core import from_json, to_json

from workflow.actions import unread_values
from workflow.definition.graph import ENDINGS, NEXT, PATCH, START, Graph
from workflow.definition.stored_json import TAG, labelled
from workflow.drawing import Edge, EdgeMark, Marks, NodeMark, draw
from workflow.errors import Unverified
from workflow.health import Check, State, check_health
from workflow.machine.enums import Cause, Kind, Outcome, Status, StepStatus
from workflow.machine.items import ItemChanges
from workflow.machine.manifest import Manifest
from workflow.machine.moves import LABEL as MOVE_LABEL
from workflow.machine.moves import name_since
from workflow.machine.patches import unpack
from workflow.machine.wording import sentence
from workflow.models import Call, Event, Step, Thread
from workflow.money import from_nanos
from workflow.scheduler import missing_workers
from workflow.store import blobs, queries
from workflow.text import dollars, label
from workflow.web import registry
from workflow.web.formatting import look_of
from workflow.web.http import page_or_part
from workflow.web.pagination import paginate
from workflow.web.permissions import METADATA_AUDITOR, THREAD_READERS, open_content, requires
from workflow.web.views import text

# Shown instead of the thread's reason to users who may not read content.
_CAUSES: dict[str, str] = {
    Cause.WORKING: "Running.",
    Cause.BACKING_OFF: "A step failed, and will be tried again.",
    Cause.DEFERRED: "Waiting for a limit, a provider, or the time of its next try.",
    Cause.PAUSED: "Its flow is paused.",
    Cause.NO_DEFINITION: "No worker has its version of the flow.",
    Cause.ENDING: "It will end once its running steps have ended.",
    Cause.GATE: "Waiting for a decision.",
    Cause.WAIT: "Waiting for a value, or for its time.",
    Cause.CHILD: "Waiting for a thread that it called.",
    Cause.UNDOING: "Undoing its effects.",
    Cause.UNKNOWN_OUTCOME: "It is unknown whether an effect took place.",
    Cause.END: "It reached the end of its flow.",
    Cause.CANCEL: "It was cancelled.",
    Cause.LED_TO_CANCEL: "Its flow led to cancellation.",
    Cause.FAIL: "Its flow led to failure.",
    Cause.ERROR: "A step failed, and will not be tried again.",
    Cause.ROUTE: "An edge could not be chosen.",
    Cause.VISITS: "A node reached its limit of visits.",
    Cause.BUDGET: "Its budget ran out.",
    Cause.STEPS: "It reached the limit of steps.",
    Cause.UNVERIFIED: "Part of its record did not verify.",
    Cause.EXPIRED: "Nobody decided in time.",
    Cause.GAVE_UP: "An admin gave up on an effect.",
}

_FOLDED_ABOVE = 700  # characters


@requires(*THREAD_READERS, METADATA_AUDITOR)
@require_safe
def thread(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    if gone := registry.gone_threads.render(request, thread_id):
        return HttpResponse(gone[0], status=410)
    seen = request.headers.get("Vidima-Seen")
    current = Thread.objects.filter(id=thread_id).only("seq", "revision", "status", "cause", "call_count")
    if seen and any(seen == _revision(each, text.streaming_calls(each), _outages(each)) for each in current):
        return HttpResponse(status=204)
    thread, head = open_thread(request, thread_id, "summary")
    page = paginate(request, thread.steps.all(), ["number"])
    streaming, outages = text.streaming_calls(thread), _outages(thread)
    context = {
        **head,
        "revision": _revision(thread, streaming, outages),
        "health": outages,
        "writing": text.card(thread, streaming) if head["readable"] else None,
        "budget": None if thread.budget_nanos is None else from_nanos(thread.budget_nanos),
        "page": page,
        "steps": with_calls(thread, page.rows),
        "panels": registry.thread_panels.render(request, thread),
        "picture": picture_of(thread),
        **path_of(request, thread, with_reasons=head["readable"]),
        **(_thread_content(thread) if head["readable"] else {"unread": unread_values(thread, with_content=False)}),
    }
    return page_or_part(request, "vidima/threads/thread.html", "vidima/threads/thread_live.html", context)


def open_thread(request: HttpRequest, thread_id: UUID, page: str, **where: Any) -> tuple[Thread, dict[str, Any]]:
    """The thread, and the context of `vidima/threads/thread_head.html`. Its `readable` says whether to show content."""
    thread = get_object_or_404(Thread.objects.select_related("definition"), id=thread_id)
    readable = open_content(request, page, thread=str(thread.id), **where)
    return thread, {
        "thread": thread,
        "readable": readable,
        "standing": missing_workers([thread]).get(thread.id) or standing_of(thread, readable=readable),
        "stand_in": thread.calls.filter(stand_in=True).exists(),
        "actions": registry.thread_actions.render(request, thread),
        "tabs": registry.thread_tabs.render(request, thread),
    }


def standing_of(thread: Thread, *, readable: bool) -> str:
    return (readable and sentence(thread.reason)) or _CAUSES.get(thread.cause) or label(thread.cause)


def _outages(thread: Thread) -> list[Check]:
    """What is down, if the thread waits for workers."""
    needs_workers = thread.status == Status.RUNNING or thread.cause == Cause.CHILD
    return [check for check in check_health() if check.state is State.DOWN] if needs_workers else []


def _revision(thread: Thread, streaming_calls: list[int], outages: list[Check]) -> str:
    children = Thread.objects.filter(parent_id=thread.id)
    below = children.aggregate(Sum("revision")).values() if thread.cause == Cause.CHILD else ()
    return ".".join(map(str, [thread.seq, thread.revision, *streaming_calls, *below, *(each.name for each in outages)]))


def _thread_content(thread: Thread) -> dict[str, Any]:
    try:
        state, unread = queries.state_of(thread), unread_values(thread)
    except Unverified as fault:
        return {"fault": str(fault)}
    graph = thread.definition.graph
    return {
        "inputs": [(name, state[name]) for name in graph.inputs if name in state],
        "state": state_card(graph, state, with_inputs=False),
        "unread": unread,
        "unapproved": _unapproved(thread),
    }


def _unapproved(thread: Thread) -> str | None:
    """The subject that the last gate did not approve, unless a step has written it since."""
    events = Event.objects.filter(chain=thread.id).order_by("seq")
    not_approved = thread.outcome in (Outcome.REJECTED, Outcome.EXPIRED)
    if not (not_approved and (decided := events.filter(kind=Kind.GATE_DECIDED).last())):
        return None
    subject = thread.graph_at(seq=decided.seq).gate(decided.data["gate"]).subject
    later = events.filter(kind=Kind.STEP_FINISHED, seq__gt=decided.seq)
    nodes = {data["node"] for data in later.values_list("data", flat=True)} - {decided.data["gate"]}
    writers = thread.definition.graph.writers.get(subject)
    return None if writers is None or nodes & writers else subject


def with_calls(thread: Thread, steps: list[Step]) -> list[tuple[Step, list[Call]]]:
    calls = defaultdict(list)
    for call in thread.calls.filter(step__in=[step.number for step in steps]).order_by("number"):
        calls[call.step].append(call)
    return [(step, calls[step.number]) for step in steps]


@requires(*THREAD_READERS, METADATA_AUDITOR)
@require_safe
def step(request: HttpRequest, thread_id: UUID, number: int) -> HttpResponse:
    step = get_object_or_404(Step.objects.select_related("thread__definition"), thread_id=thread_id, number=number)
    thread = step.thread
    readable = open_content(request, "step", thread=str(thread_id), step=number)
    calls = list(thread.calls.filter(step=number).order_by("number"))
    context = {
        "thread": thread,
        "step": step,
        "readable": readable,
        "calls": [(call, []) for call in calls],
        "panels": registry.step_panels.render(request, step),
        **(_step_content(thread, step, calls) if readable and not thread.erased_at else {}),
    }
    return render(request, "vidima/threads/step.html", context)


def _step_content(thread: Thread, step: Step, calls: list[Call]) -> dict[str, Any]:
    texts = read_texts(thread, [step.error_ref, *(ref for call in calls for ref in refs_of(call).values())])
    found: dict[str, Any] = {
        "error": texts.get(step.error_ref),
        "calls": [(call, sections_of(call, texts)) for call in calls],
    }
    try:
        found["changes"] = unpack(blobs.read(thread.id, step.output_ref)) if step.output_ref else []
        values, found["input_note"] = _step_input(thread, step)
        found["input"] = state_card(thread.graph_at(step=step.number), values)
    except Unverified as fault:
        found["fault"] = str(fault)
    return found


def _step_input(thread: Thread, step: Step) -> tuple[dict[str, Any], str]:
    """The exact values that the step's node received, and a caption for them. Raises `Unverified`."""
    graph = thread.graph_at(step=step.number)
    if step.node == PATCH:
        return queries.state_before(thread, step.place, step=step.number), "The whole state before this patch"
    node = graph.nodes[step.node]
    if step.node in graph.undo_nodes.values():
        state = queries.state_to_undo(thread, step.place)
        values = {name: value for name, value in state.items() if node.reads is None or name in node.reads}
        return values, "The state as the effect that it undoes left it"
    state = queries.state_before(thread, step.place, step=step.number)
    if not node.approval and node.reads is None:
        return state, "The whole state before this visit"
    visible = {*(node.reads or ()), *(graph.inputs if node.approval else ())}
    values = {name: value for name, value in state.items() if name in visible}
    if not node.approval:
        return values, "Just the fields that it reads"
    for manifest, items in _approved(thread, step):
        for item in (*manifest.evidence, manifest.subject):
            if item.ref:
                values[item.field] = blobs.read_json(thread.id, item.ref)
            else:
                values.pop(item.field, None)
        if items:
            changes = ItemChanges.of(items, partial(blobs.read, thread.id))
            values[manifest.subject.field] = changes.apply(values[manifest.subject.field])
    return values, "The inputs, and the subject and evidence as they were approved"


def _approved(thread: Thread, step: Step) -> list[tuple[Manifest, dict[str, Any] | None]]:
    """Each request that unlocked the step, with the items that its approval rejected or edited, if any."""
    events = Event.objects.filter(chain=thread.id).order_by("seq")
    begun = events.filter(kind=Kind.STEP_STARTED, at=step.started_at)
    seqs = [seq for event in begun if event.data["number"] == step.number for seq in event.data["approvals"]]
    opened = events.filter(kind=Kind.GATE_OPENED, seq__in=seqs)
    decided = events.filter(kind=Kind.GATE_DECIDED, seq__gt=min(seqs, default=thread.seq), at__lte=step.started_at)
    items = {event.data["opened"]: event.data.get("items") for event in decided}
    return [(Manifest.model_validate(event.data["manifest"]), items.get(event.seq)) for event in opened]


def refs_of(call: Call) -> dict[str, str | None]:
    return {"Raw request": call.request_ref, "Reply": call.reply_ref, "Error": call.error_ref}


def sections_of(call: Call, texts: dict[str | None, str]) -> list[tuple[str, str]]:
    """The prompt that a model received, message by message, followed by the call's stored texts."""
    stored = {name: texts[ref] for name, ref in refs_of(call).items() if ref}
    if call.kind == "tool" and TAG in stored.get("Reply", ""):
        stored["Reply"] = to_json(labelled(from_json(stored["Reply"]))).decode()
    try:
        messages = from_json(texts[call.request_ref])["messages"] if call.kind == "model" else []
    except ValueError:  # the request is erased or damaged, as its own section says
        messages = []
    return [*((f"Prompt ({message['role']})", message["text"]) for message in messages), *stored.items()]


def read_texts(thread: Thread, refs: Collection[str | None]) -> dict[str | None, str]:
    """The text of each blob, or a note on why it is missing, so that a page opens even if content is damaged."""
    wanted = set(filter(None, refs))
    try:
        found = blobs.read_many(thread.id, wanted)
    except Unverified as fault:
        if len(wanted) == 1:
            return {wanted.pop(): f"[not shown: {fault}]"}
        return {ref: read_texts(thread, [ref])[ref] for ref in wanted}  # one damaged blob must not hide the others
    missing = "[erased]" if thread.erased_at else "[missing from the record]"
    return {ref: found[ref].decode() if ref in found else missing for ref in wanted}


def explain(thread: Thread, events: Collection[Event], key: str = "because_ref") -> dict[int, str]:
    """By seq, each event's reason as a sentence, with the text of the blob that it names under `key`."""
    texts = read_texts(thread, [event.data.get(key) for event in events])
    return {each.seq: sentence(each.data.get("because", ""), texts.get(each.data.get(key), "")) for each in events}


@dataclass(frozen=True)
class Move:
    source: str  # empty unless it differs from the previous move's target, as with parallel branches
    to: str
    label: str
    reason: str
    here: bool


def path_of(request: HttpRequest, thread: Thread, *, with_reasons: bool) -> dict[str, Any]:
    page = paginate(
        request, Event.objects.filter(chain=thread.id, kind__in=[Kind.MOVED, Kind.THREAD_MOVED]), ["seq"], name="path"
    )
    rows = [event for event in page.rows if event.kind == Kind.MOVED]
    edges = [event.data for event in rows]
    reasons = explain(thread, rows) if with_reasons else {}
    newest = {} if page.next else {name_since(thread, row.data["to"], row.seq): index for index, row in enumerate(rows)}
    here = {newest.get(node) for node in (*thread.current_nodes, *ENDINGS)}
    moves = [
        Move(
            source=edge["from"] if index and edge["from"] != edges[index - 1]["to"] else "",
            to=edge["to"].lower() if edge["to"] in ENDINGS else edge["to"],
            label="" if edge["label"] == NEXT else edge["label"],
            reason=reasons.get(rows[index].seq, ""),
            here=index in here,
        )
        for index, edge in enumerate(edges)
    ]
    changes = [event for event in page.rows if event.kind == Kind.THREAD_MOVED]
    reasons = explain(thread, changes, "reason_ref") if with_reasons and changes else {}
    for event in reversed(changes):
        # It is listed before the edges that it took, which its commit holds too.
        index = sum(row.seq < event.seq and (row.at, row.data["label"]) != (event.at, MOVE_LABEL) for row in rows)
        moves.insert(
            index, Move("", f"moved to version {event.data['version']}", "", reasons.get(event.seq, ""), False)
        )
    return {"path": moves, "path_page": page}


class NodeTotal(NamedTuple):
    visits: int = 0
    retries: int = 0
    nanos: int = 0
    unpriced: int = 0


def node_totals(thread: Thread) -> dict[str, NodeTotal]:
    rows = thread.steps.values_list("node").annotate(
        visits=Count("place", distinct=True),
        retries=Count("number", filter=Q(attempt__gt=1) & ~Q(status=StepStatus.DEFERRED)),
        nanos=Sum("cost_nanos"),
        unpriced=Sum("unpriced_calls"),
    )
    return {node: NodeTotal(*figures) for node, *figures in rows}


def picture_of(thread: Thread, href: Callable[[str], str] = lambda node: "") -> SafeString:
    moves = Event.objects.filter(chain=thread.id, kind=Kind.MOVED).values_list("seq", "data")
    taken = Counter(
        Edge(name_since(thread, move["from"], seq), move["label"], name_since(thread, move["to"], seq))
        for seq, move in moves
    )
    totals = node_totals(thread)
    tone = look_of(thread.status).tone
    nodes = {START: NodeMark()}
    for name in {edge.target for edge in taken}:
        total = totals.get(name, NodeTotal())
        is_end = name in ENDINGS
        is_here = is_end or name in thread.current_nodes
        nodes[name] = NodeMark(total.visits, _node_note(total), tone if is_here else "", "" if is_end else href(name))
    marks = Marks(nodes, {edge: EdgeMark(count) for edge, count in taken.items()})
    return mark_safe(draw(thread.definition.graph, marks))


def _node_note(total: NodeTotal) -> str:
    known = [dollars(from_nanos(total.nanos))] if total.nanos else []
    cost = " + ".join([*known, "unknown cost"] if total.unpriced else known)
    retries = f"{total.retries:,} {'retry' if total.retries == 1 else 'retries'}" if total.retries else ""
    return " · ".join(filter(None, [cost, retries]))


class StateCard(NamedTuple):
    fields: list[tuple[str, Any, str]]  # name, value, and the label shown while it is collapsed
    raw: Mapping[str, Any]


def state_card(graph: Graph, state: Mapping[str, Any], *, with_inputs: bool = True) -> StateCard:
    names = [name for name in graph.fields if name in state and state[name] != []]
    # An agent's transcript shows what these hold, in a form that can be read.
    internal = ("tool_result", "agent_journal") if {"transcript", "tool_call"} <= graph.fields.keys() else ()
    shown = [name for name in names if with_inputs or name not in (*graph.inputs, *internal)]
    return StateCard([(name, state[name], folded_as(state[name])) for name in shown], state)


def folded_as(value: Any) -> str:
    """The label of a long value while it is collapsed. Empty for a short value."""
    if len(str(value)) <= _FOLDED_ABOVE:
        return ""
    return f"{len(value):,} items" if isinstance(value, list) and len(value) > 1 else "Show"
