"""A Django form for any list of named, typed values."""

from collections.abc import Mapping, Sequence
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from pydantic import TypeAdapter, ValidationError

from workflow.definition.annotations import is_model, item_type, unwrap
from workflow.web.formats import label
from workflow.web.forms.entries import REQUIRED, Entry, entries_of
from workflow.web.forms.fields import field_for
from workflow.web.forms.files import FILE_TYPES
from workflow.web.forms.parts import LEFT_OUT, Control, Group, Part, Rows


class TypedForm(forms.Form):
    """Draw it with `vidima/parts/typed_form.html`. Once it is valid, `values` holds one typed value for each entry.

    Controls are named by path, such as `lines.0.sku`. A post made by a row's add or remove button is not an
    answer: the form is then not valid, has no errors, and is to be shown again. Where an entry may be a file, post
    the form as `multipart/form-data` and give it `files`.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        data: QueryDict | None = None,
        *,
        files: MultiValueDict[str, Any] | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> None:
        posted = None if data is None else data.copy()
        super().__init__(posted, None if data is None else files, label_suffix="")
        self.entries = entries
        self.values: dict[str, Any] = {}
        self._posted = posted or QueryDict(mutable=True)
        self._fresh: tuple[str, ...] = ()  # how names start in the row that this post adds
        self.reshaping = "_add" in self.data or "_remove" in self.data
        self.root = self._group("", "", "", entries, initial or {}, within=())

    def is_valid(self) -> bool:
        return not self.reshaping and super().is_valid()

    def full_clean(self) -> None:
        if self.reshaping:
            self._errors = forms.utils.ErrorDict()
        else:
            super().full_clean()

    def clean(self) -> None:
        for entry in self.entries:
            if any(path.partition(".")[0] == entry.name for path in self.errors):
                continue
            part = self.root.parts[entry.name]
            value = part.value()
            try:
                adapter = TypeAdapter(entry.annotation)
                self.values[entry.name] = adapter.validate_python(
                    None if value is LEFT_OUT else value, strict=False, by_name=True
                )
            except ValidationError as invalid:
                self._place(invalid, entry, part)

    def _place(self, invalid: ValidationError, entry: Entry, part: Part) -> None:
        for error in invalid.errors():
            path, rest = part.locate(error["loc"])
            where = rest if path else (entry.name, *error["loc"])
            words = ", ".join(f"item {step + 1}" if isinstance(step, int) else step for step in where)
            message = error["msg"].removeprefix("Value error, ")
            self.add_error(path, f"{label(words)}: {message}" if words else message)

    def _group(
        self, prefix: str, title: str, help: str, entries: Sequence[Entry], given: Any, within: tuple[type, ...]
    ) -> Group:
        known = dict(given or {})  # a pydantic model iterates as pairs too
        parts = {
            entry.name: self._part(prefix + entry.name, entry, known.get(entry.name, entry.default), within)
            for entry in entries
        }
        return Group(title, help, parts)

    def _part(self, path: str, entry: Entry, initial: Any, within: tuple[type, ...]) -> Part:
        kind, optional = unwrap(entry.annotation)
        initial = None if initial is REQUIRED else initial
        title = entry.title or label(entry.name)
        model = kind if is_model(kind) else item_type(kind)
        if is_model(model) and model not in (*within, *FILE_TYPES):  # one that contains itself is asked for as JSON
            if model is kind and not optional:
                return self._group(f"{path}.", title, entry.help, entries_of(kind), initial, (*within, kind))
            given = ([initial] if initial else []) if model is kind else list(initial or ())
            needs_one = entry.default is REQUIRED and initial is None and not optional
            rows = self._rows(path, model, [None] if needs_one else given, within)
            return Rows(path, title, entry.help, rows, single=model is kind)
        required = entry.default is REQUIRED and not optional
        self.fields[path] = field_for(
            kind, optional=optional, initial=initial, required=required, label=title, help_text=entry.help
        )
        return Control(self, path, entry, optional)

    def _rows(self, path: str, model: Any, given: list[Any], within: tuple[type, ...]) -> dict[str, Group]:
        def row(number: int, initial: Any) -> Group:
            return self._group(f"{path}.{number}.", "", "", entries_of(model), initial, (*within, model))

        if not self.is_bound or path.startswith(self._fresh):
            return {f"{path}.{number}": row(number, initial) for number, initial in enumerate(given)}
        posted = [name.rpartition(".") for name in self._posted.getlist("_row") if name != self.data.get("_remove")]
        numbers = [int(end) for start, _, end in posted if start == path and end.isdecimal() and len(end) < 6]
        rows = {f"{path}.{number}": row(number, dict(enumerate(given)).get(number)) for number in numbers}
        if self.data.get("_add") == path:
            number = max(numbers, default=-1) + 1
            self._fresh = (f"{path}.{number}.",)
            rows[f"{path}.{number}"] = row(number, None)
            self._post_defaults()
        return rows

    def _post_defaults(self) -> None:
        """A bound form shows only what was posted, so a new row's defaults are put there."""
        for path, field in self.fields.items():
            if path.startswith(self._fresh) and field.initial is not None and not field.widget.needs_multipart_form:
                shown = field.prepare_value(field.initial)
                self._posted.setlist(path, shown if isinstance(shown, list) else [shown])
