"""What pages show of a thread's parent and children, and what cancelling it would undo."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import Count, Q
from django.http import HttpRequest

from workflow.definition.graph import CANCEL, EFFECTS, FAIL
from workflow.machine.enums import ENDED, Answer, Cause, Phase, Status, StepStatus
from workflow.machine.moves import current_name
from workflow.models import Branch, Definition, Event, StoredStep, Thread
from workflow.money import from_nanos
from workflow.store import families, restores
from workflow.store.call_tree import descendants, total_spend
from workflow.web.pagination import paginate

_MAY_UNDO = ~Q(status__in=ENDED, ending=Status.CANCELLED) & ~Q(status__in=ENDED, ending_cause=Cause.FAIL)


class Caller(NamedTuple):
    thread: Thread
    node: str
    place: str


def caller_of(thread: Thread) -> Caller | None:
    if thread.parent_id is None or (parent := Thread.objects.filter(id=thread.parent_id).first()) is None:
        return None
    link = Event.objects.get(chain=thread.id, seq=1).data["parent"]
    return Caller(parent, link["node"], link["place"])


def parent_link(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return {"caller": caller} if (caller := caller_of(thread)) else None


def children_panel(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if not thread.definition.graph.has_calls:
        return None
    children = Thread.objects.filter(parent_id=thread.id)
    page = paginate(request, children, ["created_at", "id"], name="children")
    if not page.rows:
        return None
    starts = Event.objects.filter(chain__in=[child.id for child in page.rows], seq=1)
    nodes = {chain: data["parent"]["node"] for chain, data in starts.values_list("chain", "data")}
    total = total_spend(thread)
    return {
        "page": page,
        "children": [(child, nodes.get(child.id, "")) for child in page.rows],
        "counts": children.values_list("status").annotate(count=Count("id")).order_by("status"),
        "total_usd": None if total.unpriced_calls else from_nanos(total.cost_nanos),
    }


class Effect(NamedTuple):
    flow: str  # empty for the thread's own
    node: str
    undo: str | None
    standing: str  # "done", "pending" while it runs or its outcome is unknown, or "given_up"
    is_held: bool  # its undo will wait for an admin, because of a fork or a restore


@dataclass(frozen=True)
class UndoPlan:
    top: Thread  # the thread that is cancelled, or the one above it that then ends too
    goes_on: Caller | None  # the thread above that one, which takes its fallback
    undone: list[tuple[Effect, int]]  # in the order of undoing, each with how often it ran
    kept: list[tuple[Effect, int]]
    live_children: int

    @property
    def has_held(self) -> bool:
        return any(effect.is_held for effect, _ in self.undone)


def undo_plan(thread: Thread) -> UndoPlan:
    top, goes_on = thread, None
    while (caller := caller_of(top)) and _waits_for_child(caller):
        node = caller.thread.definition.graph.nodes.get(caller.node)
        if node and node.fallbacks.get("error", FAIL) not in (FAIL, CANCEL):
            goes_on = caller
            break
        top = caller.thread
    below = descendants(top.id)
    threads = [*below.filter(_MAY_UNDO).order_by("-depth", "-created_at"), *Thread.objects.filter(_MAY_UNDO, id=top.id)]
    effects = Counter(_effects(threads, thread))
    can_undo = {effect: bool(effect.undo) and effect.standing != "given_up" for effect in effects}
    return UndoPlan(
        top=top,
        goes_on=goes_on,
        undone=[(effect, count) for effect, count in effects.items() if can_undo[effect]],
        kept=[(effect, count) for effect, count in effects.items() if not can_undo[effect]],
        live_children=below.exclude(status__in=ENDED).exclude(id=thread.id).count(),
    )


def _waits_for_child(caller: Caller) -> bool:
    return not caller.thread.ending and caller.thread.branches.filter(place=caller.place, phase=Phase.WAITING).exists()


def _effects(threads: list[Thread], own: Thread) -> Iterator[Effect]:
    definitions = Definition.objects.in_bulk({thread.definition_id for thread in threads})
    happened = Q(status__in=[StepStatus.COMPLETED, StepStatus.UNKNOWN]) | Q(settled_as=Answer.GIVE_UP)
    is_restored = bool(restores.unacknowledged())
    for thread in threads:
        graph = definitions[thread.definition_id].graph
        steps = StoredStep.objects.filter(happened, thread_id=thread.id, kind__in=EFFECTS).order_by("number")
        visits: dict[str, tuple[str, str, int | None]] = {
            step.place: (current_name(thread, step.node, step.number), _standing(step), step.number) for step in steps
        }
        if not thread.has_ended:
            for branch in Branch.objects.filter(thread_id=thread.id, phase=Phase.RUNNING).exclude(attempt=None):
                if graph.nodes[branch.node].is_effect:
                    visits[branch.place] = (branch.node, "pending", branch.step)
        for node, standing, number in reversed(visits.values()):
            if node not in graph.undo_nodes.values():
                undo = graph.undo_nodes.get(node)
                is_held = undo and (
                    is_restored or thread.restored or any(families.reasons_to_hold(thread, graph, undo, undoes=number))
                )
                yield Effect("" if thread.id == own.id else thread.flow, node, undo, standing, bool(is_held))


def _standing(step: StoredStep) -> str:
    return (
        "done"
        if step.status == StepStatus.COMPLETED
        else "pending"
        if step.status == StepStatus.UNKNOWN
        else "given_up"
    )
