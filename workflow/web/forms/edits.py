"""The form for editing a stored value. It starts from the stored JSON, and replaces only what the user changed."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

from workflow.definition.codec import Codec
from workflow.definition.converters import TracedRows, Unstorable
from workflow.definition.graph import Path
from workflow.definition.stored_json import Json, plain
from workflow.text import label
from workflow.web.forms import fields
from workflow.web.forms.typed import LEFT_OUT, Control, Entry, Part, Rows, TypedForm


class RevisingForm(TypedForm):
    """After validation, `revised` is the JSON to store. With `editable`, members outside those paths are read-only."""

    def __init__(
        self,
        name: str,
        codec: Codec,
        stored: Json,
        data: QueryDict | None = None,
        *,
        files: MultiValueDict[str, Any] | None = None,
        editable: Sequence[Path] = (),
    ) -> None:
        codec = codec.for_value(stored)
        super().__init__([Entry(name, codec.annotation)], data, files=files, initial={name: codec.decode([stored])[0]})
        self.revised = self._stored = stored
        self._codec, self._top = codec, self.root.parts[name]
        self._match_stored(self._top, (), plain(stored), editable or [()])

    def clean(self) -> None:
        self.drop_untouched_errors()
        for control in self._controls:
            # Its default is not shown, and an item's edit may be approved at once.
            if control.is_cleared and control.path not in self.errors:
                self.add_error(control.path, control.field.field.error_messages["required"])
        if self.errors or not self._top.is_touched:
            return
        try:
            self.revised = self._codec.revise(self._stored, _edited(self._top, plain(self._stored)))
        except Unstorable as refusal:
            for location, message in refusal.problems.items():
                self.add_error_at(location, message, self.entries[0], self._top)

    def _match_stored(self, part: Part, member: Path, shown: Json, editable: Sequence[Path]) -> None:
        """Match the part to the stored value. `editable` holds what is left of each path that leads through it."""
        if isinstance(part, Control):
            field = self.fields[part.path]
            if isinstance(field, fields.Json) and shown is not LEFT_OUT:
                field.initial = shown
            if not editable:
                _lock(field)
        elif isinstance(part, Rows):
            part.is_fixed = () not in editable
            for number, row in part.numbered:
                inner = editable if part.single else _under(editable, str(number))
                self._match_stored(row, member if part.single else (*member, "*"), _row(part, shown, number), inner)
        else:
            for name, child in part.parts.items():
                key = part.keys[name] = self._codec.stored_path(".".join((*member, name)))[-1]
                self._relabel(child, name, key)
                self._match_stored(child, (*member, name), _member(shown, key), _under(editable, key))

    def _relabel(self, part: Part, name: str, key: str) -> None:
        """The request's page names a member by its stored key, so the form does too, unless it has a title."""
        labelled = self.fields[part.path] if isinstance(part, Control) else part
        if labelled.label == label(name):
            labelled.label = label(key)


def _lock(field: forms.Field) -> None:
    """Use `readonly`, which keeps the text selectable. Also disable the widgets on which browsers ignore it."""
    if isinstance(field.widget, forms.CheckboxInput | forms.widgets.ChoiceWidget | forms.FileInput):
        field.disabled = True
    field.widget.attrs["readonly"] = True


def _under(editable: Sequence[Path], key: str) -> list[Path]:
    return [path[1:] for path in editable if not path or path[0] in (key, "*")]


def _member(value: Json, key: str) -> Json:
    return value.get(key, LEFT_OUT) if isinstance(value, dict) else LEFT_OUT


def _row(part: Rows, value: Json, number: int) -> Json:
    rows = [] if value is None or value is LEFT_OUT else [value] if part.single else value
    return rows[number] if isinstance(rows, list) and number < len(rows) else LEFT_OUT


def _edited(part: Part, shown: Json) -> Any:
    if shown is not LEFT_OUT and not part.is_touched:
        return shown
    if isinstance(part, Control):
        return part.value()
    if isinstance(part, Rows):
        rows = [_edited(row, _row(part, shown, number)) for number, row in part.numbered]
        sources = [None if _row(part, shown, number) is LEFT_OUT else number for number, _ in part.numbered]
        return next(iter(rows), None) if part.single else TracedRows(rows, sources)
    is_new = not isinstance(shown, dict)
    changed = {
        part.keys[name]: _edited(child, _member(shown, part.keys[name]))
        for name, child in part.parts.items()
        if is_new or child.is_touched
    }
    return {key: value for key, value in (changed if is_new else shown | changed).items() if value is not LEFT_OUT}
