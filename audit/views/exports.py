"""Streams the matching threads, or their calls, as CSV or JSON Lines. Figures come from their rows, not the index."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from uuid import UUID

from django import forms
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponseBadRequest, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from audit.index.update import catch_up, charges_of
from audit.views.search import Filters, Selection
from workflow.batches.sheets import escape_formula
from workflow.machine.enums import Actor, Kind
from workflow.machine.patches import order
from workflow.machine.wording import sentence
from workflow.models import Event, Thread
from workflow.money import usd_text
from workflow.serializers import branch_paths
from workflow.signing.canonical import timestamp
from workflow.store.transaction import record_export
from workflow.web.permissions import AUDITORS, may_read_content, requires

_THREAD_COLUMNS = (
    *("id", "flow", "version", "status", "cause", "started_by", "created_at", "finished_at", "erased_at"),
    *("branch_path", "steps", "cost_usd", "known_cost_usd", "unpriced_calls"),
    *("input_tokens", "output_tokens", "tool_calls", "outcome", "branch_edges"),
)
_CALL_COLUMNS = (
    *("thread", "flow", "flow_version", "call", "step", "node", "attempt", "purpose", "kind", "name", "version"),
    *("model", "answered_by", "stand_in", "status", "input_tokens", "output_tokens", "cost_usd", "estimated"),
    *("started_at", "finished_at"),
)
_BATCH_SIZE = 200
_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl"}


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: Callable[[list[UUID]], Iterator[dict[str, Any]]]
    has_content: bool = False


def _threads(thread_ids: list[UUID]) -> Iterator[dict[str, Any]]:
    paths, edges = branch_paths(thread_ids), _edges(thread_ids)
    for thread in Thread.objects.filter(id__in=thread_ids).order_by("created_at", "id"):
        yield vars(thread) | {
            "id": str(thread.id),
            "reason": sentence(thread.reason),
            "started_by": thread.started_by_name or thread.started_by,
            "created_at": timestamp(thread.created_at),
            "finished_at": thread.finished_at and timestamp(thread.finished_at),
            "erased_at": thread.erased_at and timestamp(thread.erased_at),
            "branch_path": paths[thread.id],
            "branch_edges": edges[thread.id],
            "steps": thread.step_count,
            "cost_usd": None if thread.unpriced_calls else usd_text(thread.cost_nanos),
            "known_cost_usd": usd_text(thread.cost_nanos),
        }


def _edges(thread_ids: list[UUID]) -> dict[UUID, list[dict[str, str]]]:
    """The edges that each thread took, with their labels, in the order of its path."""
    moves = Event.objects.filter(chain__in=thread_ids, kind=Kind.MOVED).order_by("seq").values_list("chain", "data")
    edges: dict[UUID, list[dict[str, str]]] = {thread_id: [] for thread_id in thread_ids}
    for thread_id, move in sorted(moves, key=lambda row: order(row[1]["place"])):
        edges[thread_id].append({name: move[name] for name in ("from", "label", "to")})
    return edges


def _calls(thread_ids: list[UUID]) -> Iterator[dict[str, Any]]:
    flows = {row[0]: row[1:] for row in Thread.objects.filter(id__in=thread_ids).values_list("id", "flow", "version")}
    for charge in charges_of(flows):
        call = charge.call
        yield vars(call) | {
            "thread": str(call.thread_id),
            "flow": flows[call.thread_id][0],
            "flow_version": flows[call.thread_id][1],
            "call": call.number,
            "node": charge.node,
            "attempt": charge.attempt,
            "purpose": charge.purpose,
            "cost_usd": None if call.cost_nanos is None else usd_text(call.cost_nanos),
            "started_at": timestamp(call.started_at),
            "finished_at": call.finished_at and timestamp(call.finished_at),
        }


TABLES = {
    "threads": Table(_THREAD_COLUMNS, _threads),
    "threads-with-content": Table((*_THREAD_COLUMNS, "reason", "facts"), _threads, has_content=True),
    "calls": Table(_CALL_COLUMNS, _calls),
}


class ExportForm(forms.Form):
    rows = forms.ChoiceField(choices=[(name, name) for name in TABLES])
    format = forms.ChoiceField(choices=[(name, name) for name in _TYPES])


@requires(*AUDITORS)
@require_safe
def export(request: HttpRequest) -> HttpResponseBase:
    form = ExportForm(request.GET)
    filters = Filters(request)
    if faults := {**form.errors, **filters.errors}:
        text = "".join(f"{name}: {messages[0]}\n" for name, messages in faults.items())
        return HttpResponseBadRequest(text, content_type="text/plain; charset=utf-8")
    name, suffix = form.cleaned_data["rows"], form.cleaned_data["format"]
    table = TABLES[name]
    if table.has_content:
        _record(request, filters)
    catch_up()
    batches = (table.rows(thread_ids) for thread_ids in _thread_ids(Selection(filters)))
    chunks = _as_csv(table.columns, batches) if suffix == "csv" else _as_json_lines(table.columns, batches)
    disposition = content_disposition_header(as_attachment=True, filename=f"vidima-{name}.{suffix}")
    return StreamingHttpResponse(chunks, content_type=_TYPES[suffix], headers={"Content-Disposition": disposition})


def _record(request: HttpRequest, filters: Filters) -> None:
    if not may_read_content(request):
        raise PermissionDenied("Reasons and facts are content, which your role may not read.")
    # A fact's value is content, which no event may hold.
    applied = {name: str(value) for name, value in filters.given.items() if name != "value"}
    record_export(Actor.of(request.user), "export", filters=applied)


def _thread_ids(selection: Selection) -> Iterator[list[UUID]]:
    """Oldest first, in separate queries, so that a slow download holds no cursor or transaction open."""
    entries = selection.entries().order_by("created_at", "id").values_list("created_at", "id")
    beyond = Q()
    while batch := list(entries.filter(beyond)[:_BATCH_SIZE]):
        yield [thread_id for _, thread_id in batch]
        at, last = batch[-1]
        beyond = Q(created_at__gte=at) & (Q(created_at__gt=at) | Q(id__gt=last))


def _as_json_lines(columns: tuple[str, ...], batches: Iterable[Iterable[dict[str, Any]]]) -> Iterator[str]:
    for rows in batches:
        yield "".join(json.dumps({name: row[name] for name in columns}) + "\n" for row in rows)


def _as_csv(columns: tuple[str, ...], batches: Iterable[Iterable[dict[str, Any]]]) -> Iterator[str]:
    yield f"\N{BYTE ORDER MARK}{','.join(columns)}\r\n"  # without the mark, Excel misreads UTF-8
    for rows in batches:
        text = io.StringIO()
        # Every text is quoted, since a spreadsheet may also split at a semicolon or a tab.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_cell(row[name]) for name in columns] for row in rows)
        yield text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False).replace(";", r"\u003b")  # so no cell can start inside it
    return escape_formula(value) if isinstance(value, str) else value
