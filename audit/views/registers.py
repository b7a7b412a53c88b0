"""The page of each register, with its filters, and its export as CSV or as a workbook."""

from datetime import UTC, date, timedelta
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from audit.registers import REGISTERS, Query, Register
from workflow.batches import sheets
from workflow.machine.enums import Actor
from workflow.models import Definition
from workflow.store import clock
from workflow.store.transaction import record_export
from workflow.web.pagination import paginate
from workflow.web.permissions import AUDITORS, may_read_content, open_content, requires
from workflow.web.views.batches import MEDIA_TYPES

_WIDE_COLUMNS = {"thread", "threads", "request", "subject", "policy", "comment", "reason", "details", "roles_after"}


class RegisterFilters(forms.Form):
    # Any person or flow is accepted, so that an old link finds nothing instead of failing.
    person = forms.CharField(widget=forms.Select, max_length=300)
    flow = forms.CharField(widget=forms.Select, max_length=300)
    outcome = forms.ChoiceField()
    since = forms.DateField(label="From", widget=forms.DateInput({"type": "date"}), input_formats=["%Y-%m-%d"])
    until = forms.DateField(label="Up to", widget=forms.DateInput({"type": "date"}), input_formats=["%Y-%m-%d"])

    def __init__(self, request: HttpRequest, register: Register) -> None:
        super().__init__(request.GET, label_suffix="")
        self.register = register
        fields: dict[str, Any] = self.fields
        fields["outcome"].choices = [("", "Any"), *register.outcomes.items()]
        if not register.flow_field:
            del fields["flow"]
        for field in fields.values():
            field.required = False
        self.is_valid()

    def clean(self) -> None:
        if self.given.get("since", date.min) > self.given.get("until", date.max):
            self.add_error("until", "This range ends before it starts.")

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.cleaned_data.items() if value}

    def link(self, register: Register, **changes: object) -> str:
        """The URL of a register, with those of the current filters that it has."""
        kept = self.given | changes
        if register is not self.register:
            kept.pop("outcome", None)
        if not register.flow_field:
            kept.pop("flow", None)
        return f"{url_of(register)}?{urlencode(kept)}".removesuffix("?")

    def offer_choices(self) -> None:
        flows = set(Definition.objects.values_list("flow", flat=True))
        for name, known in (("person", self.register.people()), ("flow", flows)):
            if name in self.fields:
                values = sorted(filter(None, known | {self.given.get(name, "")}), key=str.casefold)
                self.fields[name].widget.choices = [("", "Any"), *zip(values, values, strict=True)]

    def periods(self) -> list[tuple[str, str, bool]]:
        """Each has a label, a URL, and whether it is the one chosen."""
        today = clock.now().astimezone(UTC).date()
        month_end, year_end = today.replace(day=1) - timedelta(1), date(today.year - 1, 12, 31)
        spans = {
            "This month": (today.replace(day=1), today),
            "Last month": (month_end.replace(day=1), month_end),
            "This year": (date(today.year, 1, 1), today),
            "Last year": (date(year_end.year, 1, 1), year_end),
        }
        chosen = self.given.get("since"), self.given.get("until")
        return [
            (words, self.link(self.register, since=since, until=until), (since, until) == chosen)
            for words, (since, until) in spans.items()
        ]


def url_of(register: Register) -> str:
    return reverse(f"vidima_audit:{register.name}")


@requires(*AUDITORS)
@require_safe
def register_page(request: HttpRequest, chosen: Register) -> HttpResponse:
    filters = RegisterFilters(request, chosen)
    filters.offer_choices()
    rows = chosen.rows().none() if filters.errors else chosen.matching(Query(**filters.given))
    page = paginate(request, rows, [f"-{field}" for field in chosen.order])
    lines = chosen.lines(page.rows, content=False)
    if lines and chosen.content_columns:
        threads = list(dict.fromkeys(line["thread"] for line in lines))
        if open_content(request, chosen.name, threads=threads):
            lines = chosen.lines(page.rows, content=True)
    context = {
        "register": chosen,
        "registers": [(each, filters.link(each)) for each in REGISTERS],
        "form": filters,
        "query": urlencode(filters.given),
        "export": reverse(f"vidima_audit:{chosen.name}_export"),
        "page": page,
        "count": rows.count(),
        "lines": [line | {"outcome_label": chosen.outcomes.get(str(line.get("outcome")), "")} for line in lines],
        "has_content": bool(chosen.content_columns) and may_read_content(request),
    }
    return render(request, f"vidima/audit/registers/{chosen.name}.html", context, status=400 if filters.errors else 200)


@requires(*AUDITORS)
@require_safe
def export(request: HttpRequest, chosen: Register) -> HttpResponseBase:
    if (kind := request.GET.get("format", "csv")) not in ("csv", "xlsx"):
        return HttpResponseBadRequest("format: Use csv or xlsx.\n", content_type="text/plain; charset=utf-8")
    filters = RegisterFilters(request, chosen)
    if filters.errors:
        return redirect(f"{url_of(chosen)}?{request.GET.urlencode()}")  # which shows them
    query = Query(**filters.given)
    if kind == "xlsx" and chosen.matching(query).count() >= sheets.MAX_ROWS:
        messages.error(request, f"A workbook holds {sheets.MAX_ROWS:,} rows. Choose a shorter period, or export CSV.")
        return redirect(filters.link(chosen))
    if content := bool(chosen.content_columns) and may_read_content(request):
        record_export(Actor.of(request.user), chosen.name, filters={k: str(v) for k, v in filters.given.items()})
    table = chosen.table(query, content=content)
    if kind == "csv":
        parts = sheets.as_csv(table)
    else:
        widths = [40 if name in _WIDE_COLUMNS else 20 for name in chosen.columns + chosen.content_columns]
        parts = sheets.as_workbook(table, title=chosen.title, uncut="the CSV export has all of it", widths=widths)
    disposition = content_disposition_header(as_attachment=True, filename=f"vidima-{chosen.name}.{kind}")
    return StreamingHttpResponse(parts, content_type=MEDIA_TYPES[kind], headers={"Content-Disposition": disposition})
