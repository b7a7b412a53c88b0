"""A file's cells under the inputs they belong to, whatever the file's format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from workflow.batches.conventions import FLAGS
from workflow.batches.headers import Header
from workflow.config import config
from workflow.errors import Refused

SHEET_LINES = 1_048_576  # a spreadsheet may save all of its rows, though they are empty
HIDDEN, TOTAL = "The row is hidden.", "The row is a total."  # why a row is left out
LINES_NAMED = 10


class Typed(str):
    """A cell whose format tells its value, so that no convention applies. As text, it is what a person would see."""

    value: object

    @classmethod
    def of(cls, value: object, text: str) -> Self:
        cell = cls(text)
        cell.value = value
        return cell


class Shown(Typed):
    """A workbook's number or date, under its number format."""

    unit = ""  # what the format writes before or after a number, such as a currency
    is_rounded = False


class TextOnly(str):
    """A cell that can be read as text, but whose number is in doubt: a percentage, or an amount that rows share."""

    doubt: str

    @classmethod
    def of(cls, text: str, doubt: str) -> Self:
        cell = cls(text)
        cell.doubt = doubt
        return cell


class Broken(str):
    """A cell that has no value. Its text says why."""


class Record(NamedTuple):
    line: int
    cells: Sequence[str]


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]


class Problem(NamedTuple):
    line: int
    text: str
    input: str = ""
    convention: str = ""  # the one that would settle it

    def __str__(self) -> str:
        where = f"Line {self.line}: {self.input}:" if self.input else f"Line {self.line}:"
        return f"{where} {self.text} {FLAGS.get(self.convention, '')}".rstrip()


@dataclass
class Table:
    header: Header
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    sheet: str = ""  # where the workbook has several
    sheets: tuple[str, ...] = ()
    hidden_sheets: tuple[str, ...] = ()
    sent: dict[int, Sequence[str]] = field(default_factory=dict)  # by line, every row's cells under the headings
    left_out: dict[int, str] = field(default_factory=dict)  # by line, why a row is not data

    @property
    def columns(self) -> dict[str, str]:
        """Each input that the file has, with its heading."""
        pairs = zip(self.header.names, self.header.headings, strict=True)
        return {name: heading.strip() for name, heading in pairs if name}

    @property
    def ignored_columns(self) -> list[str]:
        pairs = zip(self.header.names, self.header.headings, strict=True)
        return [heading.strip() for name, heading in pairs if not name and heading.strip()]

    def remove(self, lines: set[int]) -> None:
        self.rows = [row for row in self.rows if row.line not in lines]
        self.problems = [problem for problem in self.problems if problem.line not in lines]

    def leave_out(self, lines: set[int], reason: str) -> None:
        self.remove(lines)
        self.left_out |= dict.fromkeys(sorted(lines & self.sent.keys()), reason)

    def notes(self) -> list[str]:
        """What a person must know about how the file was read, before any row starts."""
        notes = []
        for reason, kind in ((HIDDEN, "hidden"), (TOTAL, "total")):
            if lines := sorted(line for line, why in self.left_out.items() if why == reason):
                notes.append(f"Left out {len(lines):,} {kind} row{'s' * (len(lines) > 1)}: {listed_lines(lines)}.")
        for name, heading in self.columns.items():
            cells = ((row.line, row.cells.get(name)) for row in self.rows)
            if lines := [line for line, cell in cells if isinstance(cell, Shown) and cell.is_rounded]:
                notes.append(
                    f"Numbers under {heading} are read as the sheet shows them, rounded: {listed_lines(lines)}."
                )
        if self.hidden_sheets:
            notes.append(f"Hidden sheets are not read: {', '.join(self.hidden_sheets)}.")
        return notes


def listed_lines(lines: list[int]) -> str:
    more = f" and {len(lines) - LINES_NAMED:,} more" if len(lines) > LINES_NAMED else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:LINES_NAMED]))}{more}"


def filled(records: Iterable[Record]) -> Iterator[Record]:
    """The records that are not empty, as far as the limits allow."""
    most = config().max_batch_rows
    count = 0
    for seen, record in enumerate(records, 1):
        if any(map(str.strip, record.cells)):
            count += 1
            yield record
        if count > most or seen - count > SHEET_LINES:
            raise Refused(f"The file has more than {most:,} rows (VIDIMA_MAX_BATCH_ROWS). Split it.")


def make_table(header: Header, records: Iterable[Record]) -> Table:
    table = Table(header)
    headings = list(header.headings)
    positions = {name: position for position, name in enumerate(header.names) if name}
    width = max(position for position, heading in enumerate(headings, 1) if heading.strip())
    for line, cells in filled(records):
        if width > 1 and cells == headings:
            continue  # exports joined end to end repeat their header
        table.sent[line] = cells
        if any(map(str.strip, cells[len(headings) :])):
            hint = "Put quotes around a cell that holds the separator."
            table.problems.append(Problem(line, f"{len(cells)} cells under {len(headings)} headings. {hint}"))
        elif len(cells) < width:
            hint = "Give an empty cell its separator, and delete a line that is not data."
            table.problems.append(Problem(line, f"only {len(cells)} of {width} cells. {hint}"))
        else:
            table.rows.append(Row(line, {name: cells[position] for name, position in positions.items()}))
    return table
