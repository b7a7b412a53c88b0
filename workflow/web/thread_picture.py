"""A thread on its flow's graph: the path taken, its loops counted, and what each node cost."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from django.db.models import Count, Q, Sum
from django.utils.safestring import SafeString, mark_safe

from workflow.definition.graph import END, FAIL, START
from workflow.drawing import Edge, EdgeMark, Marks, NodeMark, draw
from workflow.models import Event, Thread
from workflow.money import from_nanos
from workflow.rules.words import Kind
from workflow.web.formats import dollars
from workflow.web.statuses import look_of


class NodeTotal(NamedTuple):
    visits: int = 0
    retries: int = 0
    nanos: int = 0
    unpriced: int = 0


def node_totals(thread: Thread) -> dict[str, NodeTotal]:
    rows = thread.steps.values_list("node").annotate(
        visits=Count("number", filter=Q(attempt=1)),
        retries=Count("number", filter=Q(attempt__gt=1)),
        nanos=Sum("cost_nanos"),
        unpriced=Sum("unpriced_calls"),
    )
    return {node: NodeTotal(*figures) for node, *figures in rows}


def picture_of(thread: Thread, href: Callable[[str], str] = lambda node: "") -> SafeString:
    moves = Event.objects.filter(chain=thread.id, kind=Kind.MOVED).values_list("data", flat=True)
    taken = Counter(Edge(move["from"], move["label"], move["to"]) for move in moves)
    totals = node_totals(thread)
    tone = look_of(thread.status).tone
    nodes = {START: NodeMark()}
    for name in {edge.target for edge in taken}:
        total = totals.get(name, NodeTotal())
        is_end = name in (END, FAIL)
        is_here = is_end or name in thread.current_nodes
        nodes[name] = NodeMark(total.visits, _note(total), tone if is_here else "", "" if is_end else href(name))
    marks = Marks(nodes, {edge: EdgeMark(count) for edge, count in taken.items()})
    return mark_safe(draw(thread.definition.graph, marks))


def _note(total: NodeTotal) -> str:
    known = [dollars(from_nanos(total.nanos))] if total.nanos else []
    cost = " + ".join([*known, "unknown cost"] if total.unpriced else known)
    retries = f"{total.retries:,} {'retry' if total.retries == 1 else 'retries'}" if total.retries else ""
    return " · ".join(filter(None, [cost, retries]))
