"""How an uploaded file is to be read. It is in the preview's address, so that Back and reloading work."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import QueryDict

from workflow.batches.readers.dates import DAY_FIRST, MONTH_FIRST, YEAR_FIRST
from workflow.batches.readers.spellings import COMMA, POINT
from workflow.batches.readers.table import Conventions
from workflow.web.formats import label

COLUMN = "column."
ENCODINGS = [
    ("", "UTF-8"),
    ("cp1252", "Western (Windows-1252)"),
    ("utf-16", "UTF-16"),
    ("cp1250", "Central European (Windows-1250)"),
    ("cp1251", "Cyrillic (Windows-1251)"),
    ("cp1254", "Turkish (Windows-1254)"),
    ("mac-roman", "Western (old Mac)"),
    ("cp932", "Japanese (Shift JIS)"),
    ("gb18030", "Chinese (GB 18030)"),
    ("cp949", "Korean (Windows-949)"),
]


def _choice(title: str, choices: Sequence[tuple[str, str]]) -> forms.ChoiceField:
    return forms.ChoiceField(label=title, choices=choices, required=False)


class ReadingForm(forms.Form):
    encoding = _choice("Encoding", ENCODINGS)
    decimal = _choice("Numbers", [("", "As the file shows"), (POINT, "1,234.56"), (COMMA, "1.234,56")])
    dates = _choice(
        "Dates",
        [
            ("", "As the file shows"),
            (DAY_FIRST, "Day first: 31/12"),
            (MONTH_FIRST, "Month first: 12/31"),
            (YEAR_FIRST, "Year first: 99/12/31"),
        ],
    )

    def __init__(self, inputs: Sequence[str], query: QueryDict) -> None:
        super().__init__(query, label_suffix="")
        self._inputs = inputs

    def conventions(self) -> Conventions:
        self.full_clean()
        named: dict[str, Any] = {
            name: self.cleaned_data[name] for name in self.base_fields if self.cleaned_data.get(name)
        }
        columns = {name: heading for name in self._inputs if (heading := self.data.get(COLUMN + name))}
        return Conventions(sheet=self.data.get("sheet") or None, columns=columns, **named)

    def offer(self, *, sheets: Sequence[str], headings: Sequence[str], found: dict[str, str]) -> None:
        """Add the choices that only the file can give, once it has been read."""
        if sheets := sheets or list(filter(None, [self.data.get("sheet")])):
            self.fields["sheet"] = _choice(
                "Sheet", [("", "The one with the columns"), *((each, each) for each in sheets)]
            )
        for name in self._inputs:
            by_name = found.get(name) if not self.data.get(COLUMN + name) else None
            others = dict.fromkeys(filter(None, [*headings, self.data.get(COLUMN + name)]))
            choices = [("", by_name or "No column"), *((each, each[:60]) for each in others if each != by_name)]
            self.fields[COLUMN + name] = _choice(label(name), choices)

    def settings(self) -> list[forms.BoundField]:
        return [field for field in self if not field.name.startswith(COLUMN)]

    def column(self, name: str) -> forms.BoundField:
        return self[COLUMN + name]
