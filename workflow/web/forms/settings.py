"""A form of settings, of which someone else may change some while it is open."""

from typing import Any

from django import forms
from django.core import signing


class SettingsForm(forms.Form):
    """It carries the values that it first showed, so that saving can apply just what this person changed."""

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
