"""The edges that a thread took, each with its reason."""

from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest

from workflow.definition.graph import END, FAIL, NEXT
from workflow.models import Event, Thread
from workflow.rules.words import Kind
from workflow.web.paging import paginate
from workflow.web.remarks import remarks


@dataclass(frozen=True)
class Move:
    source: str  # named only where the line above is not where it came from, as among parallel branches
    to: str
    label: str
    reason: str
    here: bool


def path_of(request: HttpRequest, thread: Thread, *, with_reasons: bool) -> dict[str, Any]:
    page = paginate(request, Event.objects.filter(chain=thread.id, kind=Kind.MOVED), ["seq"], name="path")
    edges = [event.data for event in page.rows]
    reasons = remarks(thread, [edge["because_ref"] for edge in edges]) if with_reasons else {}
    newest = {} if page.next else {edge["to"]: index for index, edge in enumerate(edges)}
    here = {newest.get(node) for node in (*thread.current_nodes, END, FAIL)}
    moves = [
        Move(
            source=edge["from"] if index and edge["from"] != edges[index - 1]["to"] else "",
            to=edge["to"].lower() if edge["to"] in (END, FAIL) else edge["to"],
            label="" if edge["label"] == NEXT else edge["label"],
            reason=reasons.get(edge["because_ref"], ""),
            here=index in here,
        )
        for index, edge in enumerate(edges)
    ]
    return {"path": moves, "path_page": page}
