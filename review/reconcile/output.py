"""The form in which an admin gives what a node would have written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.http import QueryDict

from workflow.definition.fields import Append, Field, Sum
from workflow.rules.patches import Change
from workflow.web.formats import label
from workflow.web.forms import Entry, TypedForm


@dataclass(frozen=True)
class Part:
    name: str
    form: TypedForm
    replaces: bool  # an Append or a Sum is left alone by giving nothing
    unchanged: bool


class OutputForm:
    """A form for each field, since a node need not write all of its `writes`. `reported` is a late result's patch."""

    def __init__(self, fields: Sequence[Field[Any]], data: QueryDict | None, reported: Sequence[Change] | None) -> None:
        initial = {field.name: value for field in fields if (value := _written(field, reported or ()))}
        if data is not None:
            unchanged = set(data.getlist("_unchanged"))
        else:
            unchanged = set() if reported is None else {field.name for field in fields} - initial.keys()
        self.parts = []
        for field in fields:
            replaces = not isinstance(field, Append | Sum)
            left = replaces and field.name in unchanged
            given = {field.name: initial[field.name][0]} if field.name in initial else {}
            form = TypedForm([_entry(field)], None if left else data, initial=given)
            self.parts.append(Part(field.name, form, replaces, left))

    def is_valid(self) -> bool:
        return all(part.unchanged or part.form.is_valid() for part in self.parts)

    @property
    def values(self) -> dict[str, Any]:
        given = ((part, part.form.values[part.name]) for part in self.parts if not part.unchanged)
        return {part.name: value for part, value in given if part.replaces or value}


def _entry(field: Field[Any]) -> Entry:
    if isinstance(field, Append):
        items: Any = list
        return Entry(field.name, items[field.annotation], [], title=f"{label(field.name)} to add")
    if isinstance(field, Sum):
        return Entry(field.name, field.annotation, field.default, title=f"{label(field.name)} to add")
    return Entry(field.name, field.annotation)


def _written(field: Field[Any], changes: Sequence[Change]) -> tuple[Any] | None:
    """What the changes come to for one field, wrapped, since that may itself be None."""
    values = [field.decode(change.value) for change in changes if change.field == field.name]
    if not values:
        return None
    if isinstance(field, Append):
        return ([item for items in values for item in items],)
    return (sum(values),) if isinstance(field, Sum) else (values[-1],)
