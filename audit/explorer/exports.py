"""The matching threads, or their calls, as a stream of CSV or JSON Lines."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any
from uuid import UUID

from django import forms
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponseBadRequest, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from audit.explorer import export_rows
from audit.explorer.filters import Filters
from audit.explorer.index.updating import catch_up
from audit.explorer.selection import Selection
from workflow.rules.actors import Actor
from workflow.spreadsheets import defused
from workflow.web.content_access import may_read_content, record_export
from workflow.web.roles import AUDITORS, requires

_THREADS_AT_ONCE = 200
_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl"}


class Export(forms.Form):
    rows = forms.ChoiceField(choices=[(name, name) for name in export_rows.TABLES])
    format = forms.ChoiceField(choices=[(name, name) for name in _TYPES])


@requires(*AUDITORS)
@require_safe
def export(request: HttpRequest) -> HttpResponseBase:
    asked = Export(request.GET)
    filters = Filters(request)
    if faults := {**asked.errors, **filters.errors}:
        said = "".join(f"{name}: {messages[0]}\n" for name, messages in faults.items())
        return HttpResponseBadRequest(said, content_type="text/plain; charset=utf-8")
    name, suffix = asked.cleaned_data["rows"], asked.cleaned_data["format"]
    table = export_rows.TABLES[name]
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
    """Oldest first, a query at a time: a slow download holds no cursor or transaction open."""
    entries = selection.entries().order_by("created_at", "id").values_list("created_at", "id")
    beyond = Q()
    while batch := list(entries.filter(beyond)[:_THREADS_AT_ONCE]):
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
        csv.writer(text).writerows([_cell(row[name]) for name in columns] for row in rows)
        yield text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return defused(value) if isinstance(value, str) else value
