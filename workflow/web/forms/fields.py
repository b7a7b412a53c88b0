"""The form field for each type that fits in one control. These fields only parse; pydantic validates."""

from collections.abc import Sequence, Set
from datetime import date, datetime, time, timedelta, tzinfo
from datetime import timezone as FixedOffset
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.utils import timezone
from pydantic import AnyUrl, AwareDatetime, TypeAdapter, ValidationError

from workflow.definition.converters import ANYTHING, Unstorable, converter_for
from workflow.definition.stored_json import plain, read_json
from workflow.definition.types import choices_of, item_type, unwrap
from workflow.text import as_words
from workflow.web.forms.files import FILE_TYPES, Files
from workflow.web.http import as_typed

_LINE_TYPES = (str, int, float, Decimal, date, UUID)


def field_for(annotation: Any, *, initial: Any, **options: Any) -> forms.Field:
    """`initial` is a Python value of that type, or None."""
    kind, optional = unwrap(annotation)
    item = item_type(kind)
    never_missing: dict[str, Any] = options | {"required": False}  # unticked is False, and no items is a list
    if kind in FILE_TYPES:
        return Files(kind, many=False, initial=initial, **options)
    if item in FILE_TYPES:
        return Files(item, many=True, initial=initial, **never_missing)
    if kind is bool and not optional:
        return forms.BooleanField(initial=initial, **never_missing)
    # A control with no choice for a value, such as two flags together, would post another.
    if (choices := (True, False) if kind is bool else choices_of(kind)) and initial in (*choices, None):
        return _one_of(choices, initial, options)
    if (choices := choices_of(item)) and all(each in choices for each in initial or ()):
        return _some_of(choices, initial, never_missing)
    if item in _LINE_TYPES and all(_fits_a_line(value) for value in initial or ()):
        return Lines(item, initial=initial, **never_missing)
    return _scalar(kind, initial, options) or Json(initial=_as_json(annotation, initial), **options)


def _scalar(kind: Any, initial: Any, options: dict[str, Any]) -> forms.Field | None:
    options = options | {"initial": initial}
    if kind in (datetime, AwareDatetime):
        return ZonedDateTime(**options)
    if kind is date:
        day = forms.DateInput({"type": "date"}, "%Y-%m-%d")
        return forms.DateField(widget=day, input_formats=["%Y-%m-%d"], **options)
    if kind is time:
        return TimeOfDay(**options)
    if isinstance(kind, type) and issubclass(kind, UUID | AnyUrl):
        options["initial"] = initial and str(initial)
        return forms.CharField(empty_value=None, **options)
    if kind in (float, Decimal) and initial is not None and not Decimal(initial).is_finite():
        options["initial"] = None  # a number's control cannot hold it
    simple = {str: Text, int: forms.IntegerField, float: forms.FloatField, Decimal: forms.DecimalField}
    return simple[kind](**options) if isinstance(kind, type) and kind in simple else None


def _one_of(choices: Sequence[Any], initial: Any, options: dict[str, Any]) -> forms.Field:
    return forms.TypedChoiceField(
        choices=[("", "Choose…" if options["required"] else "Not set"), *_labelled(choices)],
        coerce=partial(_chosen, choices),
        empty_value=None,
        initial=None if initial is None else _key(initial),
        **options,
    )


def _some_of(choices: Sequence[Any], initial: Any, options: dict[str, Any]) -> forms.Field:
    return Checkboxes(
        choices=_labelled(choices),
        coerce=partial(_chosen, choices),
        widget=forms.CheckboxSelectMultiple,
        initial=[_key(choice) for choice in initial or ()],
        **options,
    )


def _chosen(choices: Sequence[Any], key: str) -> Any:
    return choices[[_key(choice) for choice in choices].index(key)]


def _key(choice: Any) -> str:
    return str(choice.value if isinstance(choice, Enum) else choice)


def _labelled(choices: Sequence[Any]) -> list[tuple[str, str]]:
    def word(choice: Any) -> str:
        if isinstance(choice, bool):
            return "Yes" if choice else "No"
        return as_words(choice.name.lower() if isinstance(choice, Enum) else str(choice))

    is_clear = len(set(map(word, choices))) == len(choices)
    return [(_key(choice), word(choice) if is_clear else _key(choice)) for choice in choices]


def _as_json(annotation: Any, value: Any) -> Any:
    try:
        return None if value is None else plain(converter_for(annotation).write(value))
    except Unstorable:
        return plain(ANYTHING.write(value))  # a default or a validator may leave a value of another type


def _fits_a_line(value: object) -> bool:
    """Whether the value survives being written on one line of a textarea."""
    return value is not None and _as_browser_posts(str(value)).strip().splitlines() == [str(value)]


class Text(forms.CharField):
    """Unlike Django's own, it keeps the spaces around the text."""

    widget = forms.Textarea(attrs={"rows": 2, "dir": "auto"})

    def to_python(self, value: Any) -> str:
        text = as_typed(str(value or ""))
        if self.required and text.isspace():
            return ""
        before = self.initial or ""
        has_crlf_only = 0 < before.count("\r\n") == before.count("\n")
        return text.replace("\n", "\r\n") if has_crlf_only else text

    def has_changed(self, initial: Any, data: Any) -> bool:
        return _as_browser_posts(initial or "") != _as_browser_posts(data or "")


def _as_browser_posts(text: str) -> str:
    return as_typed(text).replace("\r", "\n").replace("\0", "\N{REPLACEMENT CHARACTER}")


class ZonedDateTime(forms.DateTimeField):
    """Shows a time in its own time zone, and keeps that zone when the time is edited."""

    widget = forms.DateTimeInput({"type": "datetime-local", "step": 1}, "%Y-%m-%dT%H:%M:%S")

    def __init__(self, *, initial: datetime | None, help_text: str, **options: Any) -> None:
        self._given = initial
        self._zone = initial.tzinfo if initial else timezone.get_current_timezone()
        shown = initial and initial.replace(tzinfo=None, microsecond=0)
        super().__init__(initial=shown, help_text=_with_zone(help_text, self._zone), input_formats=[], **options)

    def prepare_value(self, value: Any) -> Any:
        return value

    def to_python(self, value: Any) -> datetime | None:
        typed = self._parse(value)
        if typed is None or typed.tzinfo or self._zone is None:
            return typed
        first, second = (typed.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        if first.utcoffset() == second.utcoffset():
            return first
        if (first.utcoffset() or timedelta()) < (second.utcoffset() or timedelta()):
            raise forms.ValidationError(f"The clocks skip this time in {self._zone}.")
        if self._given is None:
            raise forms.ValidationError(f"This time comes twice in {self._zone}, as the clocks go back.")
        return second if second.utcoffset() == self._given.utcoffset() else first

    def has_changed(self, initial: Any, data: Any) -> bool:
        try:
            return bool(self._parse(data) != initial)
        except forms.ValidationError:
            return True

    def _parse(self, value: Any) -> datetime | None:
        try:
            return datetime.fromisoformat(value.strip()) if value else None
        except ValueError:
            raise forms.ValidationError(self.error_messages["invalid"]) from None


class TimeOfDay(forms.TimeField):
    """A changed time keeps its offset."""

    widget = forms.TimeInput({"type": "time", "step": 1}, "%H:%M:%S")

    def __init__(self, *, initial: time | None, help_text: str, **options: Any) -> None:
        self._zone = initial.tzinfo if initial else None
        shown = initial and initial.replace(tzinfo=None, microsecond=0)
        super().__init__(initial=shown, help_text=_with_zone(help_text, self._zone), **options)

    def clean(self, value: Any) -> Any:
        typed = super().clean(value)
        return typed and typed.replace(tzinfo=self._zone)


def _with_zone(help_text: str, zone: tzinfo | None) -> str:
    if zone is None:
        return help_text
    offset = zone.utcoffset(None)  # None for a zone whose offset varies
    return f"{help_text} Time in {zone if offset is None else FixedOffset(offset)}.".strip()


class Checkboxes(forms.TypedMultipleChoiceField):
    """Choices that were already selected keep their order."""

    def to_python(self, value: Any) -> list[str]:
        ticked = super().to_python(value) or []
        return [key for key in self.initial if key in ticked] + [key for key in ticked if key not in self.initial]

    def has_changed(self, initial: Any, data: Any) -> bool:
        return set(initial) != set(data)


class Lines(forms.CharField):
    widget = forms.Textarea(attrs={"rows": 3, "placeholder": "One on each line"})

    def __init__(self, item: Any, *, initial: Any, **options: Any) -> None:
        self._items: TypeAdapter[list[Any]] = TypeAdapter(list[item])
        lines = [str(each) for each in initial or ()]
        super().__init__(initial="\n".join(sorted(lines) if isinstance(initial, Set) else lines), **options)

    def clean(self, value: Any) -> list[Any]:
        try:
            return self._items.validate_python(_lines(super().clean(value)))
        except ValidationError as invalid:
            problems = [f"Item {int(error['loc'][0]) + 1}: {error['msg']}" for error in invalid.errors()]
            raise forms.ValidationError(problems) from None

    def has_changed(self, initial: Any, data: Any) -> bool:
        return _lines(initial) != _lines(data or "")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


class Json(forms.JSONField):
    widget = forms.Textarea(attrs={"rows": 4, "class": "mono", "placeholder": "JSON", "spellcheck": "false"})
    empty_values = [None, ""]

    def to_python(self, value: Any) -> Any:
        try:
            return read_json(value) if value and value.strip() else None
        except ValueError as error:
            is_deep = "recursion" in str(error)
            raise forms.ValidationError("This JSON is nested too deeply." if is_deep else "Enter valid JSON.") from None

    def prepare_value(self, value: Any) -> Any:
        return "" if value is None else super().prepare_value(value)

    def has_changed(self, initial: Any, data: Any) -> bool:
        if (data or "").strip() == self.prepare_value(initial):
            return False
        try:
            return repr(self.to_python(data)) != repr(initial)  # to Python, 1 equals both 1.0 and True
        except forms.ValidationError:
            return True

    def bound_data(self, data: Any, initial: Any) -> Any:
        return forms.fields.InvalidJSONInput(data or "")  # shown again exactly as it was typed
