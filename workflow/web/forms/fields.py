"""The form field for each type that fits in one control. They only parse: pydantic has the last word."""

from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from django import forms
from django.utils import timezone
from pydantic import AnyUrl, AwareDatetime
from pydantic_core import to_jsonable_python

from workflow.definition.annotations import choices_of, item_type
from workflow.web.formats import label
from workflow.web.forms.files import FILE_TYPES, Files
from workflow.web.typed_text import as_typed

_ONE_A_LINE = (str, int, float, Decimal, date, UUID)


class Text(forms.CharField):
    """Unlike Django's own, it keeps the spaces around the text."""

    widget = forms.Textarea(attrs={"rows": 2, "dir": "auto"})

    def to_python(self, value: Any) -> str:
        text = as_typed(str(value or ""))
        return "" if self.required and text.isspace() else text


class Lines(forms.CharField):
    widget = forms.Textarea(attrs={"rows": 3, "placeholder": "One on each line"})

    def prepare_value(self, value: Any) -> Any:
        return value if value is None or isinstance(value, str) else "\n".join(map(str, value))

    def clean(self, value: Any) -> list[str]:
        return [line.strip() for line in super().clean(value).split("\n") if line.strip()]


class Json(forms.JSONField):
    widget = forms.Textarea(attrs={"rows": 4, "class": "mono", "placeholder": "JSON", "spellcheck": "false"})
    empty_values = [None, ""]

    def to_python(self, value: Any) -> Any:
        try:
            return super().to_python(value)
        except (RecursionError, ValueError):
            raise forms.ValidationError("This JSON is nested too deeply, or a number in it is too long.") from None

    def bound_data(self, data: Any, initial: Any) -> Any:
        return forms.fields.InvalidJSONInput(data or "")  # shown again exactly as it was typed


def field_for(kind: Any, *, optional: bool, initial: Any, **options: Any) -> forms.Field:
    """`initial` is a Python value of `kind`, or None."""
    item = item_type(kind)
    never_missing: dict[str, Any] = options | {"required": False}  # unticked is False, and no items is a list
    if kind in FILE_TYPES:
        return Files(kind, many=False, initial=initial, **options)
    if item in FILE_TYPES:
        return Files(item, many=True, initial=initial, **never_missing)
    if kind is bool and not optional:
        return forms.BooleanField(initial=initial, **never_missing)
    if choices := (True, False) if kind is bool else choices_of(kind):
        return _one_of(choices, initial, options)
    if choices := choices_of(item):
        return _some_of(choices, initial, never_missing)
    if item in _ONE_A_LINE and all(_fits_a_line(value) for value in initial or ()):
        return Lines(initial=initial, **never_missing)
    return _scalar(kind, initial, options) or Json(initial=to_jsonable_python(initial), **options)


def _scalar(kind: Any, initial: Any, options: dict[str, Any]) -> forms.Field | None:
    options = options | {"initial": initial}
    if kind in (datetime, AwareDatetime):
        options["help_text"] = f"{options['help_text']} Time in {timezone.get_current_timezone_name()}.".strip()
        widget = forms.DateTimeInput({"type": "datetime-local", "step": 1}, "%Y-%m-%dT%H:%M:%S")
        return forms.DateTimeField(widget=widget, input_formats=[], **options)
    if kind is date:
        day = forms.DateInput({"type": "date"}, "%Y-%m-%d")
        return forms.DateField(widget=day, input_formats=["%Y-%m-%d"], **options)
    if kind is time:
        return forms.TimeField(widget=forms.TimeInput({"type": "time", "step": 1}, "%H:%M:%S"), **options)
    if isinstance(kind, type) and issubclass(kind, UUID | AnyUrl):
        return forms.CharField(empty_value=None, **options)
    plain = {str: Text, int: forms.IntegerField, float: forms.FloatField, Decimal: forms.DecimalField}
    return plain[kind](**options) if isinstance(kind, type) and kind in plain else None


def _one_of(choices: Sequence[Any], initial: Any, options: dict[str, Any]) -> forms.Field:
    by_key = {_key(choice): choice for choice in choices}
    return forms.TypedChoiceField(
        choices=[("", "Choose…" if options["required"] else "Not set"), *_labelled(choices)],
        coerce=by_key.__getitem__,
        empty_value=None,
        initial=None if initial is None else _key(initial),
        **options,
    )


def _some_of(choices: Sequence[Any], initial: Any, options: dict[str, Any]) -> forms.Field:
    by_key = {_key(choice): choice for choice in choices}
    return forms.TypedMultipleChoiceField(
        choices=_labelled(choices),
        coerce=by_key.__getitem__,
        widget=forms.CheckboxSelectMultiple,
        initial=[_key(choice) for choice in initial or ()],
        **options,
    )


def _key(choice: Any) -> str:
    return str(choice.value if isinstance(choice, Enum) else choice)


def _labelled(choices: Sequence[Any]) -> list[tuple[str, str]]:
    def word(choice: Any) -> str:
        if isinstance(choice, bool):
            return "Yes" if choice else "No"
        return label(choice.name.lower() if isinstance(choice, Enum) else choice)

    return [(_key(choice), word(choice)) for choice in choices]


def _fits_a_line(value: object) -> bool:
    """Whether it would come back unchanged from a list written one item a line."""
    return str(value).strip().splitlines() == [str(value)]
