"""The filters that the pages across threads share. They live in the address."""

from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import forms
from django.http import HttpRequest
from django.urls import reverse

from audit.explorer.index import tags
from audit.models.index import FilterChoice
from workflow.definition.graph import START
from workflow.models import Definition
from workflow.money import MAX_DOLLARS
from workflow.rules.words import Status
from workflow.web.content_access import may_read_content
from workflow.web.statuses import look_of

_HAD = {tags.RETRY: "A call in a retry", tags.LOST: "A lost call", tags.UNPRICED: "An unknown price"}
_IN_SIGHT = ("flow", "status", "since", "until")


class Chip(NamedTuple):
    label: str
    value: str
    without: str  # the address with this filter taken off


class DollarsField(forms.DecimalField):
    widget = forms.TextInput(attrs={"inputmode": "decimal", "placeholder": "$"})
    default_error_messages = {"invalid": "Write dollars with a point, such as 0.05."}

    def __init__(self, label: str) -> None:
        super().__init__(label=label, min_value=0, max_value=MAX_DOLLARS, decimal_places=9)

    def to_python(self, value: Any) -> Any:
        return super().to_python(value and value.strip().removeprefix("$"))


class Filters(forms.Form):
    # A list offers what is known, but any name is taken: an old link should find nothing rather than fail.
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
        """A fact's name filters nothing until it has a value."""
        filled = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        return {name: value for name, value in filled.items() if name != "fact" or "value" in filled}

    def link(self, page: str, **changes: object) -> str:
        """The address of one of these pages, with the same filters but for `changes`."""
        return reverse(f"vidima_audit:{page}") + self.query(**changes)

    def query(self, **changes: object) -> str:
        kept = {name: value for name, value in (self.given | changes).items() if value is not None}
        return f"?{urlencode(kept)}" if kept else ""

    def chips(self) -> list[Chip]:
        """The filters that are set, but folded out of sight."""
        given = self.given
        order = self.request.GET.get("order")
        shown = {name: str(value) for name, value in given.items() if name not in (*_IN_SIGHT, "fact")}
        chips = []
        for name, value in shown.items():
            label = (name == "value" and given.get("fact")) or str(self[name].label)
            text = _HAD.get(value, value) if name == "had" else value
            chips.append(Chip(label, text, self.request.path + self.query(order=order, **{name: None})))
        return chips

    def in_sight(self) -> list[forms.BoundField]:
        return [self[name] for name in _IN_SIGHT]

    def folded(self) -> list[forms.BoundField]:
        left_out = _IN_SIGHT if may_read_content(self.request) else (*_IN_SIGHT, "fact", "value")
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
