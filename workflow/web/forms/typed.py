"""A Django form for any list of named, typed values."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError

from workflow.definition.annotations import is_model, item_type, unwrap
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.stored_json import plain
from workflow.web.formats import label
from workflow.web.forms.entries import REQUIRED, Entry, entries_of
from workflow.web.forms.fields import field_for
from workflow.web.forms.files import FILE_TYPES
from workflow.web.forms.parts import LEFT_OUT, Control, Group, Location, Part, Rows


class TypedForm(forms.Form):
    """Draw it with `vidima/parts/typed_form.html`. Once it is valid, `values` holds one typed value for each entry.

    Controls are named by path, such as `lines.0.sku`. A post made by a row's add or remove button is not an
    answer: the form is then not valid, has no errors, and is to be shown again. Where an entry may be a file, post
    the form as `multipart/form-data` and give it `files`. A control that comes back as it was drawn gives its
    initial value exactly.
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
        self._controls: list[Control] = []
        self._given = initial or {}
        self.root = Group("", "", self._parts("", entries, self._given, within=()), REQUIRED)

    def is_valid(self) -> bool:
        return not self.reshaping and super().is_valid()

    def full_clean(self) -> None:
        if self.reshaping:
            self._errors = forms.utils.ErrorDict()
        else:
            super().full_clean()

    def clean(self) -> None:
        self.forgive_untouched()
        for entry in self.entries:
            if any(path.partition(".")[0] == entry.name for path in self.errors):
                continue
            part = self.root.parts[entry.name]
            value = part.value()
            try:
                if part.is_touched:
                    adapter = TypeAdapter(entry.annotation)
                    value = adapter.validate_python(None if value is LEFT_OUT else value, strict=False, by_name=True)
                self.values[entry.name] = self._checked_again(entry, value) if entry.name in self._given else value
            except Unstorable as refusal:
                for location, message in refusal.problems.items():
                    self.place(location, message, entry, part)
            except ValidationError as invalid:
                for error in invalid.errors():
                    self.place(error["loc"], error["msg"], entry, part)

    def _checked_again(self, entry: Entry, value: Any) -> Any:
        """An initial value was read back without its validators, which may refuse it today. Raises `Unstorable`."""
        codec = Codec(entry.annotation)
        (stored,) = codec.store([value])
        return codec.decode([codec.revise(stored, plain(stored))])[0]

    def forgive_untouched(self) -> None:
        """A control's own checks, such as that text is not blank, are for what a person typed."""
        for control in self._controls:
            if not control.is_touched:
                self.errors.pop(control.path, None)

    def place(self, location: Location, message: str, entry: Entry, part: Part) -> None:
        """Show one of pydantic's complaints beside its control, or above the form."""
        path, rest = part.locate(location)
        where = rest if path else (entry.name, *location)
        words = ", ".join(f"item {step + 1}" if isinstance(step, int) else step for step in where)
        message = message.removeprefix("Value error, ")
        self.add_error(path, f"{label(words)}: {message}" if words else message)

    def _parts(
        self, prefix: str, entries: Sequence[Entry], given: Mapping[str, Any], within: tuple[type, ...]
    ) -> dict[str, Part]:
        return {
            entry.name: self._part(prefix + entry.name, entry, given.get(entry.name, entry.default), within)
            for entry in entries
        }

    def _group(self, path: str, title: str, help: str, model: Any, initial: Any, within: tuple[type, ...]) -> Group:
        given = {} if initial is REQUIRED else vars(initial) if isinstance(initial, BaseModel) else initial
        return Group(title, help, self._parts(f"{path}.", entries_of(model), given, (*within, model)), initial)

    def _part(self, path: str, entry: Entry, initial: Any, within: tuple[type, ...]) -> Part:
        kind, optional = unwrap(entry.annotation)
        initial = REQUIRED if initial is None and not optional and kind not in (Any, JsonValue) else initial
        shown = None if initial is REQUIRED else initial
        title = entry.title or label(entry.name)
        model = kind if is_model(kind) else item_type(kind)
        # A model that contains itself is asked for as JSON. So is a filled set, whose rows would have no fixed order.
        if is_model(model) and model not in (*within, *FILE_TYPES) and not (shown and isinstance(shown, Set)):
            if model is kind and not optional:
                return self._group(path, title, entry.help, kind, initial, within)
            given = [] if shown is None else [shown] if model is kind else list(shown)
            needs_one = entry.default is REQUIRED and initial is REQUIRED and not optional
            rows = self._rows(path, model, [REQUIRED] if needs_one else given, within)
            return Rows(path, title, entry.help, rows, single=model is kind, initial=initial, drawn=len(given))
        field = self.fields[path] = field_for(
            entry.annotation,
            initial=shown,
            required=entry.default is REQUIRED and not optional,
            label=title,
            help_text=entry.help,
        )
        if initial is not REQUIRED and field.initial in (None, ""):
            field.required = False  # or the browser would not send it back as it was drawn
        self._controls.append(Control(self, path, entry, optional, initial))
        return self._controls[-1]

    def _rows(self, path: str, model: Any, given: list[Any], within: tuple[type, ...]) -> dict[str, Group]:
        def row(number: int) -> Group:
            initial = given[number] if number < len(given) else REQUIRED
            return self._group(f"{path}.{number}", "", "", model, initial, within)

        if not self.is_bound or path.startswith(self._fresh):
            return {f"{path}.{number}": row(number) for number in range(len(given))}
        posted = [name.rpartition(".") for name in self._posted.getlist("_row") if name != self.data.get("_remove")]
        numbers = sorted({int(end) for start, _, end in posted if start == path and end.isdecimal() and len(end) < 6})
        rows = {f"{path}.{number}": row(number) for number in numbers}
        if self.data.get("_add") == path:
            number = max([len(given) - 1, *numbers]) + 1
            self._fresh = (f"{path}.{number}.",)
            rows[f"{path}.{number}"] = row(number)
            self._post_defaults()
        return rows

    def _post_defaults(self) -> None:
        """A bound form shows only what was posted, so a new row's defaults are put there."""
        for path, field in self.fields.items():
            if path.startswith(self._fresh) and field.initial is not None and not field.widget.needs_multipart_form:
                shown = field.prepare_value(field.initial)
                self._posted.setlist(path, shown if isinstance(shown, list) else [shown])
