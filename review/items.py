"""The table of a request that is decided item by item, and the changes that are posted from it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from django import forms
from django.http import QueryDict

from review.evidence import ReviewContent, content_of
from review.models import ReviewRequest
from workflow.caching import cached_property
from workflow.definition.codec import Stored
from workflow.definition.stored_json import Json, labelled
from workflow.errors import Refused
from workflow.machine.enums import Outcome
from workflow.machine.items import ItemChanges, always_asks_again, items_in
from workflow.runtime.items import item_codec
from workflow.store.queries import code_for, code_of
from workflow.web.formatting import columns_of, count_hidden, is_number, summand_in, total_of
from workflow.web.forms.edits import RevisingForm
from workflow.web.forms.typed import Control, Group, Part, Rows

_FORM = "answer"  # the id of the page's form, which the table lies outside of
_ZONED = re.compile(r"\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
_CONTROL_WIDTH = 10  # characters


@dataclass(frozen=True)
class Cell:
    name: str
    value: Any
    is_number: bool
    controls: list[forms.BoundField]
    is_replaced_by_control: bool  # the control shows all of the value, so it need not be drawn as well
    is_edited: bool
    new_value: Any

    @property
    def amount(self) -> Decimal | None:
        return summand_in(self.name, self.new_value if self.is_edited else self.value)


@dataclass(frozen=True)
class Row:
    position: int
    cells: list[Cell]
    is_rejected: bool
    is_edited: bool
    was_posted: bool

    @property
    def number(self) -> int:
        return self.position + 1


@dataclass
class ItemTable:
    """`posted` is the answer that was just sent, if any. With `asks`, the table has controls."""

    review: ReviewRequest
    content: ReviewContent
    asks: bool
    posted: QueryDict

    def __post_init__(self) -> None:
        assert self.content.subject is not None
        self.name, self._stored = self.content.subject.field, items_in(self.content.subject.value)
        self._graph = self.review.thread.graph_at(seq=self.review.seq)
        self.gate = self._graph.gate(self.review.gate)
        self.lacks_code = self.asks and code_for(self.review.thread.definition_id) is None
        self.asks &= not self.lacks_code

    def changes(self) -> ItemChanges:
        """What was posted. Raises `Refused`, which names the first item whose edit is not valid."""
        if not self._rejected.issubset(range(len(self._stored))):
            raise Refused("This answer names an item that the request does not have. Read it again.")
        edited = {}
        for at in sorted(self._posted_by_item.keys() - self._rejected) if self.gate.editable else ():
            if not (form := self._form(at)).is_valid():
                path, errors = next(iter(form.errors.items()))
                where = f", {form[path].label}" if path in form.fields and "." in path else ""
                raise Refused(f"Item {at + 1}{where}: {' '.join(map(str, errors))}")
            edited[at] = Stored(form.revised)
        return ItemChanges(self._rejected, edited)

    @cached_property
    def rows(self) -> list[Row]:
        changes = self.content.item_changes
        rejected = self._rejected if self.asks else changes.rejected
        return [
            Row(
                position=at,
                cells=list(self._cells(at, item, changes.edited.get(at, item))),
                is_rejected=at in rejected,
                is_edited=at in changes.edited,
                was_posted=at in self._posted_by_item,
            )
            for at, item in enumerate(self._stored)
        ]

    @property
    def totals(self) -> list[Decimal | None]:
        """For each column of money, the sum over the items that are not rejected."""
        kept = [row for row in self.rows if not row.is_rejected]
        columns = ([row.cells[at].amount for row in kept] for at in range(len(self._numeric)))
        return [None if None in amounts or not amounts else total_of(filter(None, amounts)) for amounts in columns]

    @property
    def totals_by_column(self) -> list[tuple[Cell, Decimal | None]]:
        """Each with the first cell of its column, which has the name."""
        return list(zip(self.rows[0].cells, self.totals, strict=True))

    @property
    def has_totals(self) -> bool:
        return any(total is not None for total in self.totals)

    @property
    def kept(self) -> int:
        return sum(not row.is_rejected for row in self.rows)

    @property
    def is_decided(self) -> bool:
        return self.review.status == Outcome.APPROVED or bool(self.content.item_changes)

    @property
    def asks_again_after(self) -> str:
        """The least change that is known to lead to a new request: a "rejection", an "edit", or none."""
        if always_asks_again(self._graph, self.review.manifest, has_edits=False):
            return "rejection"
        return "edit" if always_asks_again(self._graph, self.review.manifest, has_edits=True) else ""

    @cached_property
    def _columns(self) -> list[str]:
        """Empty where the items are not alike, and each is drawn whole."""
        return columns_of(list(map(labelled, self._stored)))

    @cached_property
    def _numeric(self) -> dict[str, bool]:
        members = [self._members(item) for item in self._stored]
        return {name: all(is_number(name, each[name]) for each in members) for name in self._columns or [self.name]}

    def _members(self, item: Json) -> dict[str, Any]:
        shown = labelled(item)
        return shown if self._columns and isinstance(shown, dict) else {self.name: shown}

    def _cells(self, at: int, item: Json, edited: Json) -> Iterator[Cell]:
        old, new = self._members(item), self._members(edited)
        if old.keys() != new.keys():  # the edit gave it other members, which are shown in its first cell
            new = old | {next(iter(old)): labelled(edited)}
        parts = self._parts(self._form(at)) if self.asks and self.gate.editable else {}
        for name, is_numeric in self._numeric.items():
            controls = [control.field for control in _controls(parts[name])] if name in parts else []
            is_whole = isinstance(parts.get(name), Control) and bool(controls) and _fits_a_control(old[name])
            for control in controls:
                named = f"{control.label} of item {at + 1}" if "." in control.name else f"Item {at + 1}"
                _set_up(control.field, named)
            yield Cell(name, old[name], is_numeric, controls, is_whole, repr(old[name]) != repr(new[name]), new[name])

    def _parts(self, form: RevisingForm) -> dict[str, Part]:
        """By column, the part of the item's form that edits it."""
        (top,) = form.root.children
        if not self._columns:
            return {self.name: top}
        if isinstance(top, Group):
            return {top.keys[name]: part for name, part in top.parts.items()}
        return {self._columns[-1]: Group("", "", {"": top}, None)}  # one control holds the whole item

    def _form(self, at: int) -> RevisingForm:
        codec = item_codec(code_of(self.review.thread), self.review.gate)
        editable = [path[1:] for path in self._graph.editable_paths(self.review.gate)]
        form = RevisingForm(f"item{at}", codec, self._stored[at], editable=editable)
        if (data := self._posted_by_item.get(at)) is None:
            return form
        data.setlist("_row", list(_row_paths(form.root)))  # the table adds and removes no row inside an item
        form = RevisingForm(f"item{at}", codec, self._stored[at], data, editable=editable)
        # What the table does not draw is not posted, and that must not remove a file or untick a box.
        parts = (part for name, part in self._parts(form).items() if name in self._numeric)
        drawn = {control.field.name for part in parts for control in _controls(part)}
        form.undrawn = form.fields.keys() - drawn - data.keys()
        return form

    @cached_property
    def _rejected(self) -> set[int]:
        return set(map(_position, self.posted.getlist("reject")))

    @cached_property
    def _posted_by_item(self) -> dict[int, QueryDict]:
        """An item's controls count only if `edit` names it, because a browser posts nothing for an unticked box."""
        by_name: defaultdict[str, QueryDict] = defaultdict(lambda: QueryDict(mutable=True))
        for key, values in self.posted.lists():
            by_name[key.partition(".")[0]].setlist(key, values)
        named = map(_position, self.posted.getlist("edit"))
        return {at: by_name[f"item{at}"] for at in named if 0 <= at < len(self._stored)}


def table_of(
    review: ReviewRequest, content: ReviewContent, *, asks: bool = False, posted: QueryDict | None = None
) -> ItemTable | None:
    """None unless the request is decided item by item, and has items that can be read."""
    is_per_item = review.thread.graph_at(seq=review.seq).gate(review.gate).per_item
    if not (is_per_item and content.subject and items_in(content.subject.value)):
        return None
    return ItemTable(review, content, asks, posted or QueryDict())


def posted_changes(review: ReviewRequest, posted: QueryDict) -> ItemChanges:
    """Raises `Refused`. A rejection or a request for changes is about the whole list, whatever its table holds."""
    if posted.get("outcome") not in (Outcome.APPROVED, Outcome.EDITED) or not posted.keys() & {"reject", "edit"}:
        return ItemChanges()
    content = content_of(review)
    if (table := table_of(review, content, posted=posted)) is None:
        raise Refused(f"This cannot be approved: {content.fault or 'it is not decided item by item'}.")
    return table.changes()


def _position(text: str) -> int:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else -1


def _controls(part: Part) -> Iterator[Control]:
    """Those that can be typed in. An answer carries no file."""
    if isinstance(part, Control):
        widget = part.field.field.widget
        if not (widget.attrs.get("readonly") or widget.needs_multipart_form):
            yield part
    else:
        for child in part.rows.values() if isinstance(part, Rows) else part.children:
            yield from _controls(child)


def _row_paths(part: Part) -> Iterator[str]:
    if isinstance(part, Rows):
        yield from part.rows
    if not isinstance(part, Control):
        for child in part.rows.values() if isinstance(part, Rows) else part.children:
            yield from _row_paths(child)


def _fits_a_control(value: Any) -> bool:
    """A control marks no hidden character, shows no time zone, and scrolls what is longer than its box."""
    text = str(value)
    return len(text) <= _CONTROL_WIDTH and "\n" not in text and not (count_hidden(value) or _ZONED.search(text))


def _set_up(control: forms.Field, name: str) -> None:
    """The browser must not hold back a rejection because a control is empty, so the server checks that."""
    control.required = False
    control.widget.attrs |= {"form": _FORM, "aria-label": name, "autocomplete": "off"}
    if isinstance(control.widget, forms.Textarea):
        control.widget.attrs["rows"] = 1
