"""`TypedForm`, a Django form for any list of typed values, and `SettingsForm`, which applies only what a user changed.

A typed form is a tree of parts: a `Control` for a value, a `Group` for a model, and `Rows` for a list of models.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, get_args

from django import forms
from django.core import signing
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError
from pydantic_core import PydanticUndefined

from workflow.caching import cached_property
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.stored_json import plain
from workflow.definition.types import is_model, item_type, unwrap
from workflow.text import label
from workflow.web.forms.fields import Json, field_for
from workflow.web.forms.files import FILE_TYPES
from workflow.web.forms.patterns import without_pattern

REQUIRED: Any = PydanticUndefined

LEFT_OUT: Any = object()

_LINE_LENGTH = 100

Location = Sequence[str | int]


@dataclass(frozen=True)
class Entry:
    name: str
    annotation: Any
    default: Any = REQUIRED
    help: str = ""
    title: str = ""
    constraints: tuple[Any, ...] = ()  # that pydantic keeps apart from a member's annotation


def _entries_of(model: type[BaseModel]) -> list[Entry]:
    return [
        Entry(
            name,
            field.annotation,
            # A factory that needs the other fields cannot run yet. pydantic calls it if the field is left out.
            None if field.default_factory_takes_validated_data else field.get_default(call_default_factory=True),
            field.description or "",
            field.title or "",
            tuple(field.metadata),
        )
        for name, field in model.model_fields.items()
    ]


def _is_short(*annotations: Any) -> bool:
    """Whether a text is constrained to a pattern, or to a length that fits on a line."""
    return any(
        getattr(each, "pattern", None)
        or 0 < (getattr(each, "max_length", None) or 0) <= _LINE_LENGTH
        or _is_short(*get_args(each), *getattr(each, "metadata", ()))
        for each in annotations
    )


@dataclass
class Control:
    template: ClassVar[str] = "vidima/parts/typed_control.html"
    form: "TypedForm"
    path: str
    entry: Entry
    optional: bool
    initial: Any  # REQUIRED where there is none

    @property
    def field(self) -> forms.BoundField:
        return self.form[self.path]

    @cached_property
    def is_touched(self) -> bool:
        """A control may not show all of a value, so one that is posted back unchanged keeps its initial value."""
        form, control = self.form, self.field.field
        if self.initial is REQUIRED:
            return True
        is_omitted = control.widget.value_omitted_from_data(form.data, form.files, self.path)
        is_left = is_omitted or control.disabled or self.path in form.undrawn
        return not is_left and control.has_changed(control.initial, self.field.data)

    def value(self) -> Any:
        if not self.is_touched:
            return self.initial
        value = self.form.cleaned_data.get(self.path)
        if isinstance(self.field.field, Json) and (self.field.data or "").strip():
            return value  # null, [] and "" are what was typed
        if self.optional and (value in (None, "", []) or (isinstance(value, str) and value.isspace())):
            return None
        if value is None or (value == "" and self._empty_means_default):
            return LEFT_OUT if self.entry.default is REQUIRED else self.entry.default
        return value

    @property
    def is_cleared(self) -> bool:
        """It had a value and cannot be without one. An empty text is a value."""
        is_blank = self.field.data == "" and self.form.cleaned_data.get(self.path) is None
        return is_blank and self.is_touched and not self.optional and self.initial is not REQUIRED

    @property
    def _empty_means_default(self) -> bool:
        """For a text that is shown as optional, but whose type refuses an empty one."""
        entry = self.entry
        if entry.default is REQUIRED:
            return False
        constrained: Any = Annotated[(entry.annotation, *entry.constraints)] if entry.constraints else entry.annotation
        return not TypeAdapter(constrained).validator.isinstance_python("")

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
    """A list of models or, with `single`, an optional model. Submit buttons add and remove rows."""

    template: ClassVar[str] = "vidima/parts/typed_rows.html"
    path: str
    label: str
    help: str
    rows: dict[str, Group]
    single: bool
    initial: Any
    initial_count: int  # the initial rows keep their numbers, and new rows get higher ones
    is_fixed: bool = False  # no row may be added or removed

    @property
    def takes_rows(self) -> bool:
        return not (self.is_fixed or (self.single and self.rows))

    @property
    def numbered(self) -> list[tuple[int, Group]]:
        return [(int(path.rpartition(".")[2]), row) for path, row in self.rows.items()]

    @cached_property
    def is_touched(self) -> bool:
        is_reshaped = self.initial is REQUIRED or len(self.rows) != self.initial_count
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


class TypedForm(forms.Form):
    """Render it with `vidima/parts/typed_form.html`. Once it is valid, `values` holds one typed value for each entry.

    Controls are named by path, such as `lines.0.sku`. A post made by a row's add or remove button is not a
    submission: the form is then not valid, has no errors, and should be shown again. If an entry may be a file, post
    the form as `multipart/form-data` and pass `files`. A control that is posted back unchanged gives exactly its
    initial value.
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
        self._fresh: tuple[str, ...] = ()  # the name prefix of the row that this post adds
        self.reshaping = "_add" in self.data or "_remove" in self.data
        self.undrawn: set[str] = set()  # controls that the page leaves out, so their absence is no change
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
        self.drop_untouched_errors()
        for entry in self.entries:
            if any(path.partition(".")[0] == entry.name for path in self.errors):
                continue
            part = self.root.parts[entry.name]
            value = part.value()
            try:
                if part.is_touched:
                    adapter = TypeAdapter(entry.annotation)
                    value = adapter.validate_python(None if value is LEFT_OUT else value, strict=False, by_name=True)
                self.values[entry.name] = self._revalidated(entry, value) if entry.name in self._given else value
            except Unstorable as refusal:
                for location, message in refusal.problems.items():
                    self.add_error_at(location, message, entry, part)
            except ValidationError as invalid:
                for error in invalid.errors():
                    self.add_error_at(error["loc"], error["msg"], entry, part)

    def _revalidated(self, entry: Entry, value: Any) -> Any:
        """An initial value was loaded without its validators, which may now reject it. Raises `Unstorable`."""
        codec = Codec(entry.annotation)
        (stored,) = codec.store([value])
        return codec.decode([codec.revise(stored, plain(stored))])[0]

    def drop_untouched_errors(self) -> None:
        """A control's own checks, such as that text is not blank, apply only to what the user typed."""
        for control in self._controls:
            if not control.is_touched:
                self.errors.pop(control.path, None)

    def add_error_at(self, location: Location, message: str, entry: Entry, part: Part) -> None:
        """Show a pydantic error beside its control, or above the form."""
        path, rest = part.locate(location)
        where = rest if path else (entry.name, *location)
        words = ", ".join(f"item {step + 1}" if isinstance(step, int) else step for step in where)
        message = without_pattern(message.removeprefix("Value error, "))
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
        return Group(title, help, self._parts(f"{path}.", _entries_of(model), given, (*within, model)), initial)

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
            return Rows(path, title, entry.help, rows, single=model is kind, initial=initial, initial_count=len(given))
        field = self.fields[path] = field_for(
            entry.annotation,
            initial=shown,
            required=entry.default is REQUIRED and not optional,
            label=title,
            help_text=entry.help,
        )
        if kind is str and _is_short(entry.annotation, *entry.constraints):
            field.widget.attrs["rows"] = 1
        if initial is not REQUIRED and field.initial in (None, ""):
            field.required = False  # or the browser would not send it back as it was rendered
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
        for path, each in self.fields.items():
            if path.startswith(self._fresh) and each.initial is not None and not each.widget.needs_multipart_form:
                shown = each.prepare_value(each.initial)
                self._posted.setlist(path, shown if isinstance(shown, list) else [shown])


class SettingsForm(forms.Form):
    """Carries the values that it first showed, so saving does not undo what someone else changed meanwhile."""

    shown = forms.CharField(widget=forms.HiddenInput, required=False)

    def __init__(self, data: Any = None, *, initial: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._shown = initial or {}
        super().__init__(data, initial={**self._shown, "shown": signing.dumps(self._shown, salt=__name__)}, **kwargs)

    def clean(self) -> dict[str, Any]:
        if signed := self.cleaned_data.pop("shown", ""):
            try:
                self._shown = signing.loads(signed, salt=__name__)
            except signing.BadSignature:
                raise forms.ValidationError("This form is out of date. Open the page again.") from None
        return self.cleaned_data

    @property
    def changes(self) -> dict[str, Any]:
        """The cleaned value of each field that the person changed."""
        return {
            name: value
            for name, value in self.cleaned_data.items()
            if self.fields[name].has_changed(self._shown.get(name), self[name].data)
        }

    def ticked(self, name: str) -> list[str]:
        return [choice for choice in self.cleaned_data[name] if choice not in self._shown.get(name, ())]

    def unticked(self, name: str) -> list[str]:
        return [choice for choice in self._shown.get(name, ()) if choice not in self.cleaned_data[name]]
