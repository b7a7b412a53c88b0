"""The tree of a typed form: a control, a group of parts for a model, or rows of groups for a list of models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from django import forms

from workflow.web.forms.entries import REQUIRED, Entry

LEFT_OUT: Any = object()

Location = Sequence[str | int]


@dataclass
class Control:
    template: ClassVar[str] = "vidima/parts/typed_control.html"
    form: forms.Form
    path: str
    entry: Entry
    optional: bool
    initial: Any  # REQUIRED where there is none

    @property
    def field(self) -> forms.BoundField:
        return self.form[self.path]

    @cached_property
    def is_touched(self) -> bool:
        """A control cannot show all of a value, so one that comes back as it was drawn stands for its initial value."""
        form, control = self.form, self.field.field
        if self.initial is REQUIRED:
            return True
        is_omitted = control.widget.value_omitted_from_data(form.data, form.files, self.path)
        return not (is_omitted or control.disabled) and control.has_changed(control.initial, self.field.data)

    def value(self) -> Any:
        if not self.is_touched:
            return self.initial
        value = self.form.cleaned_data.get(self.path)
        if value in (None, "", []) and self.optional:
            return None
        if value is None:
            return LEFT_OUT if self.entry.default is REQUIRED else self.entry.default
        return value

    def locate(self, location: Location) -> tuple[str | None, Location]:
        return self.path, location


@dataclass
class Group:
    template: ClassVar[str] = "vidima/parts/typed_group.html"
    label: str
    help: str
    parts: "dict[str, Part]"
    initial: Any
    keys: dict[str, str] = field(default_factory=dict)  # each part's key in stored JSON, where a form needs it

    @cached_property
    def is_touched(self) -> bool:
        return self.initial is REQUIRED or any(part.is_touched for part in self.parts.values())

    @property
    def children(self) -> "list[Part]":
        """For templates, where `parts.values` would find a field of that name."""
        return list(self.parts.values())

    def value(self) -> Any:
        if not self.is_touched:
            return self.initial
        extra = getattr(self.initial, "model_extra", None) or {}
        values = extra | {name: part.value() for name, part in self.parts.items()}
        return {name: value for name, value in values.items() if value is not LEFT_OUT}

    def locate(self, location: Location) -> tuple[str | None, Location]:
        """The control that one of pydantic's errors is about, if any, and what is left of its location."""
        by_key = self.parts | {key: self.parts[name] for name, key in self.keys.items()}
        part = by_key.get(str(location[0])) if location else None
        return part.locate(location[1:]) if part else (None, location)


@dataclass
class Rows:
    """A list of models, or with `single` a model that may be None. Rows come and go by submit buttons."""

    template: ClassVar[str] = "vidima/parts/typed_rows.html"
    path: str
    label: str
    help: str
    rows: dict[str, Group]
    single: bool
    initial: Any
    drawn: int  # how many rows the initial value has; they keep their numbers, and new rows get higher ones
    is_fixed: bool = False  # no row may be added or removed

    @property
    def takes_rows(self) -> bool:
        return not (self.is_fixed or (self.single and self.rows))

    @property
    def numbered(self) -> list[tuple[int, Group]]:
        return [(int(path.rpartition(".")[2]), row) for path, row in self.rows.items()]

    @cached_property
    def is_touched(self) -> bool:
        is_reshaped = self.initial is REQUIRED or len(self.rows) != self.drawn
        return is_reshaped or any(row.is_touched for row in self.rows.values())

    def value(self) -> Any:
        if not self.is_touched:
            return self.initial
        values = [row.value() for row in self.rows.values()]
        return next(iter(values), None) if self.single else values

    def locate(self, location: Location) -> tuple[str | None, Location]:
        rows = list(self.rows.values())
        if self.single and rows:
            return rows[0].locate(location)
        if location and isinstance(location[0], int) and location[0] < len(rows):
            return rows[location[0]].locate(location[1:])
        return None, location


Part = Control | Group | Rows
