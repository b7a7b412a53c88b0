"""What a file may leave in doubt, and what its user says about that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from workflow.errors import Refused

# How to settle each doubt on the command line. The upload page has a field of each name.
FLAGS = {
    "encoding": "Save it as UTF-8, or name its encoding, as in --encoding cp1252.",
    "decimal": "Say which with --decimal point or --decimal comma.",
    "dates": "Say which with --dates day-first, month-first or year-first.",
    "sheet": "Say which with --sheet NAME.",
    "columns": "Rename a column, or say which to use with --column INPUT=HEADING.",
}


@dataclass(frozen=True)
class Conventions:
    encoding: str = "utf-8"
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # an input, and the heading of its column


class Unclear(Refused):
    """The file can be read once `convention` is named. `choices` are the file's own sheets or headings."""

    def __init__(self, finding: str, convention: str, choices: tuple[str, ...] = ()) -> None:
        super().__init__(f"{finding} {FLAGS[convention]}")
        self.finding, self.convention, self.choices = finding, convention, choices
