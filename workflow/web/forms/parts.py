"""The tree of a typed form: a control, a group of parts for a model, or rows of groups for a list of models."""

from collections.abc import Sequence
from dataclasses import dataclass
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

    @property
    def field(self) -> forms.BoundField:
        return self.form[self.path]

    def value(self) -> Any:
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

    @property
    def children(self) -> "list[Part]":
        """For templates, where `parts.values` would find a field of that name."""
        return list(self.parts.values())

    def value(self) -> dict[str, Any]:
        values = {name: part.value() for name, part in self.parts.items()}
        return {name: value for name, value in values.items() if value is not LEFT_OUT}

    def locate(self, location: Location) -> tuple[str | None, Location]:
        """The control that one of pydantic's errors is about, if any, and what is left of its location."""
        part = self.parts.get(str(location[0])) if location else None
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

    def value(self) -> Any:
        values = [row.value() for row in self.rows.values()]
        return next(iter(values), None) if self.single else values

    def locate(self, location: Location) -> tuple[str | None, Location]:
        rows = list(self.rows.values())
        if self.single and rows:
            return rows[0].locate(location)
        if location and isinstance(location[0], int):
            return rows[location[0]].locate(location[1:])
        return None, location


Part = Control | Group | Rows
