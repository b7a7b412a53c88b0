"""The thread search page, and the filters that it shares with the paths and costs pages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import forms
from django.db.models import Exists, OuterRef, QuerySet, Sum, Value
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_safe

from audit.index import update
from audit.index.update import catch_up_briefly
from audit.models import DailyCost, DailyPath, FilterChoice, Path, ThreadCost, ThreadEntry, ThreadTag
from workflow.caching import cached_property
from workflow.definition.graph import START
from workflow.machine.enums import Status
from workflow.models import Definition, Thread
from workflow.money import MAX_DOLLARS, to_nanos
from workflow.text import fact_values
from workflow.web.formatting import look_of
from workflow.web.pagination import paginate
from workflow.web.permissions import AUDITORS, may_read_content, open_content, requires
from workflow.web.views.dashboard import previews
from workflow.web.views.threads import standing_of

MAX_SUMMED_THREADS = 5000  # the most threads summed one by one, unless the user asks for all
NEWEST, MOST_EXPENSIVE = ["-created_at", "-id"], ["-cost_nanos", "-id"]

_HAD = {update.RETRY: "A call in a retry", update.LOST: "A lost call", update.UNPRICED: "An unknown price"}
_MAIN_FILTERS = ("flow", "status", "since", "until")
_GROUP_LOOKUPS = {"flow": "flow", "version": "version", "status": "status", "since": "day__gte", "until": "day__lte"}
_BY_PATH = {"node", "edge", "path"}
_FACTS_LISTED = 4


class Chip(NamedTuple):
    label: str
    value: str
    without: str  # the URL without this filter


class DollarsField(forms.DecimalField):
    widget = forms.TextInput(attrs={"inputmode": "decimal", "placeholder": "$"})
    default_error_messages = {"invalid": "Write dollars with a point, such as 0.05."}

    def __init__(self, label: str) -> None:
        super().__init__(label=label, min_value=0, max_value=MAX_DOLLARS, decimal_places=9)

    def to_python(self, value: Any) -> Any:
        return super().to_python(value and value.strip().removeprefix("$"))


class Filters(forms.Form):
    # The selects accept any value, so that an old link finds nothing instead of failing.
    flow = forms.CharField(widget=forms.Select)
    status = forms.CharField(widget=forms.Select)
    since = forms.DateField(label="Started from", widget=forms.DateInput({"type": "date"}), input_formats=["%Y-%m-%d"])
    until = forms.DateField(label="Started up to", widget=forms.DateInput({"type": "date"}), input_formats=["%Y-%m-%d"])
    version = forms.IntegerField(min_value=0, max_value=2**31 - 1, widget=forms.Select)
    node = forms.CharField(label="Node visited", widget=forms.Select)
    model = forms.CharField(widget=forms.Select)
    prompt = forms.CharField(label="Prompt version", widget=forms.Select)
    reviewer = forms.CharField(widget=forms.Select)
    had = forms.CharField(label="That had", widget=forms.Select)
    fact = forms.CharField(widget=forms.Select)
    value = forms.CharField(label="Fact's value")
    min_cost = DollarsField("Cost from")
    max_cost = DollarsField("Cost up to")
    edge = forms.CharField(widget=forms.HiddenInput)  # source, label and target, with spaces between
    path = forms.CharField(widget=forms.HiddenInput)

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.GET, label_suffix="")
        self.request = request
        for field in self.fields.values():
            field.required = False
        self.is_valid()

    def clean(self) -> None:
        given = self.cleaned_data
        if given.get("value") and not may_read_content(self.request):
            self.add_error("value", "Facts are content, which your role may not read.")
        elif given.get("value") and not given.get("fact"):
            self.add_error("fact", "Choose the fact that has this value.")
        for low, high in (("since", "until"), ("min_cost", "max_cost")):
            if None not in (given.get(low), given.get(high)) and given[low] > given[high]:
                self.add_error(high, "This range ends before it starts.")

    @property
    def given(self) -> dict[str, Any]:
        """The filters that are set. A fact's name counts only together with a value."""
        filled = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        return {name: value for name, value in filled.items() if name != "fact" or "value" in filled}

    def link(self, page: str, **changes: object) -> str:
        """The URL of an audit page, with the current filters and `changes` applied."""
        return reverse(f"vidima_audit:{page}") + self.query(**changes)

    def query(self, **changes: object) -> str:
        kept = {name: value for name, value in (self.given | changes).items() if value is not None}
        return f"?{urlencode(kept)}" if kept else ""

    def chips(self) -> list[Chip]:
        """The active filters that are inside "More filters"."""
        given = self.given
        order = self.request.GET.get("order")
        shown = {name: str(value) for name, value in given.items() if name not in (*_MAIN_FILTERS, "fact")}
        chips = []
        for name, value in shown.items():
            label = (name == "value" and given.get("fact")) or str(self[name].label)
            text = _HAD.get(value, value) if name == "had" else value
            chips.append(Chip(label, text, self.request.path + self.query(order=order, **{name: None})))
        return chips

    def main_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in _MAIN_FILTERS]

    def more_fields(self) -> list[forms.BoundField]:
        left_out = _MAIN_FILTERS if may_read_content(self.request) else (*_MAIN_FILTERS, "fact", "value")
        return [field for field in self.visible_fields() if field.name not in left_out]

    def offer_choices(self) -> None:
        known: defaultdict[str, set[str]] = defaultdict(set)
        for kind, value in FilterChoice.objects.values_list("kind", "value"):
            known[kind].add(value)
        for flow, version, graph in Definition.objects.values_list("flow", "version", "description"):
            known["flow"].add(flow)
            if self.given.get("flow") in (None, flow):
                known["version"].add(str(version))
                known["node"] |= graph["nodes"].keys() - {START}
        fixed = {"status": {each.value: look_of(each).word for each in Status}, "had": _HAD}
        for name, field in self.fields.items():
            if isinstance(field.widget, forms.Select):
                order = int if name == "version" else str.casefold
                choices = dict(fixed.get(name) or {value: value for value in sorted(known[name], key=order)})
                if chosen := str(self.cleaned_data.get(name) or ""):
                    choices.setdefault(chosen, chosen)
                field.widget.choices = [("", "Any"), *choices.items()]


class Selection:
    def __init__(self, filters: Filters, *, sum_all: bool = False) -> None:
        self.given, self.sum_all = filters.given, sum_all
        # An invalid filter matches nothing, so that it does not look as if it was applied.
        self._group_filters: dict[str, Any] = {"pk__in": []} if filters.errors else {}
        self._group_filters |= {
            lookup: self.given[name] for name, lookup in _GROUP_LOOKUPS.items() if name in self.given
        }

    def entries(self) -> QuerySet[ThreadEntry]:
        given = self.given
        entries = ThreadEntry.objects.filter(**self._group_filters, **self._on_paths)
        # Repeat the dates on `created_at`, which the list's database indexes use.
        if "since" in given:
            entries = entries.filter(created_at__gte=datetime.combine(given["since"], time.min, UTC))
        if "until" in given:
            entries = entries.filter(created_at__lte=datetime.combine(given["until"], time.max, UTC))
        if "min_cost" in given:
            entries = entries.filter(cost_nanos__gte=to_nanos(given["min_cost"]))
        if "max_cost" in given:  # an unknown price may be above any limit
            entries = entries.filter(cost_nanos__lte=to_nanos(given["max_cost"]), unpriced_calls=0)
        kinds = (update.MODEL, update.PROMPT, update.REVIEWER, update.HAD)
        wanted = [update.tag(kind, given[kind]) for kind in kinds if kind in given]
        if "value" in given and "fact" in given:
            wanted.append(update.fact_tag(given["fact"], given["value"]))
        for tag in wanted:
            entries = entries.filter(Exists(ThreadTag.objects.filter(thread_id=OuterRef("id"), tag=tag)))
        return entries

    def path_rows(self) -> QuerySet[Any] | None:
        """Rows with `path`, `threads`, `cost_nanos` and `unpriced_calls`. None if they would take long to add up."""
        if self.given.keys() <= _GROUP_LOOKUPS.keys() | _BY_PATH:
            return DailyPath.objects.filter(**self._group_filters, **self._on_paths)
        return self.entries().annotate(threads=Value(1)) if self._may_sum else None

    def cost_lines(self) -> QuerySet[Any] | None:
        """Rows like `CostLine`. None if they would take long to add up."""
        if self.given.keys() <= _GROUP_LOOKUPS.keys():
            return DailyCost.objects.filter(**self._group_filters)
        return ThreadCost.objects.filter(thread_id__in=self.entries().values("id")) if self._may_sum else None

    @cached_property
    def _may_sum(self) -> bool:
        return self.sum_all or not self.entries()[MAX_SUMMED_THREADS:].exists()

    @cached_property
    def _on_paths(self) -> dict[str, Any]:
        if not self.given.keys() & _BY_PATH:
            return {}
        paths = Path.objects.filter(**{name: self.given[name] for name in ("flow", "version") if name in self.given})
        if "path" in self.given:
            paths = paths.filter(id=self.given["path"])
        return {"path__in": [path.id for path in paths if self._passes(path)]}

    def _passes(self, path: Path) -> bool:
        nodes = {None, *(target for _, _, target, _ in path.edges)}
        edges = {None, *(" ".join(edge[:3]) for edge in path.edges)}
        return self.given.get("node") in nodes and self.given.get("edge") in edges


class ThreadRow(NamedTuple):
    thread: Thread
    preview: str
    standing: str
    facts: list[tuple[str, str]]
    stand_in: bool
    had: list[str]


@dataclass
class SearchPage:
    request: HttpRequest

    def __post_init__(self) -> None:
        self.is_current = catch_up_briefly()
        self.filters = Filters(self.request)
        self.selection = Selection(self.filters, sum_all="all" in self.request.GET)

    def render(self, template: str, context: dict[str, Any]) -> HttpResponse:
        self.filters.offer_choices()
        shared = {"filters": self.filters, "is_behind": not self.is_current, "max_summed_threads": MAX_SUMMED_THREADS}
        return render(self.request, template, shared | context, status=400 if self.filters.errors else 200)

    def listing(self, entries: Sequence[ThreadEntry]) -> dict[str, Any]:
        """The context of `vidima/audit/rows.html`."""
        found = Thread.objects.in_bulk([entry.id for entry in entries])
        threads = [found[entry.id] for entry in entries if entry.id in found]
        readable = bool(threads) and open_content(self.request, "list", threads=[str(each.id) for each in threads])
        about = previews(threads) if readable else {}
        lines = set(ThreadCost.objects.filter(thread_id__in=found).values_list("thread_id", "purpose", "stand_in"))
        purposes = {line[:2] for line in lines}
        stand_ins = {line[0] for line in lines if line[2]}
        rows = [
            ThreadRow(
                thread,
                about.get(thread.id, ""),
                standing_of(thread, readable=readable),
                list(fact_values(thread.facts))[:_FACTS_LISTED] if readable else [],
                thread.id in stand_ins,
                [purpose for purpose in (update.RETRY, update.LOST) if (thread.id, purpose) in purposes],
            )
            for thread in threads
        ]
        return {"rows": rows, "readable": readable, "stand_in": bool(stand_ins)}


@requires(*AUDITORS)
@require_safe
def threads(request: HttpRequest) -> HttpResponse:
    search = SearchPage(request)
    by_cost = request.GET.get("order") == "cost"
    page = paginate(request, search.selection.entries(), MOST_EXPENSIVE if by_cost else NEWEST)
    context = {"page": page, "by_cost": by_cost, **search.listing(page.rows)}
    if (rows := search.selection.path_rows()) is not None:
        context["totals"] = rows.aggregate(
            count=Sum("threads", default=0),
            nanos=Sum("cost_nanos", default=0),
            unpriced=Sum("unpriced_calls", default=0),
        )
    return search.render("vidima/audit/threads.html", context)
