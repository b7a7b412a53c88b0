"""The table that every reader produces: a file's header, rows and problems, with the cells matched to inputs."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from workflow.config import config
from workflow.definition.state import Field
from workflow.errors import Refused
from workflow.machine.reasons import Code

# How to resolve each ambiguity on the command line. The upload page has a field for each.
FLAGS = {
    "encoding": "Save it as UTF-8, or name its encoding, as in --encoding cp1252.",
    "decimal": "Say which with --decimal point or --decimal comma.",
    "dates": "Say which with --dates day-first, month-first or year-first.",
    "sheet": "Say which with --sheet NAME.",
    "columns": "Rename a column, or say which to use with --column INPUT=HEADING.",
}

LINES_SEARCHED = 50

SHEET_LINES = 1_048_576  # a spreadsheet may save all of its rows, though they are empty
HIDDEN, TOTAL = Code.ROW_HIDDEN(), Code.ROW_TOTAL()  # why a row is left out
LINES_NAMED = 10


@dataclass(frozen=True)
class Conventions:
    """The user's choices for whatever is ambiguous in a file."""

    encoding: str = "utf-8"
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # an input, and the heading of its column


class AmbiguousFormat(Refused):
    """The file can be read once `convention` is named. `choices` are the file's own sheets or headings."""

    def __init__(self, finding: str, convention: str, choices: tuple[str, ...] = ()) -> None:
        super().__init__(f"{finding} {FLAGS[convention]}")
        self.finding, self.convention, self.choices = finding, convention, choices


class Header(NamedTuple):
    line: int
    headings: Sequence[str]
    names: Sequence[str | None]  # of the input under each heading
    separator: str = ""

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset(filter(None, self.names))

    @property
    def width(self) -> int:
        return sum(bool(heading.strip()) for heading in self.headings)


class ExpectedColumns:
    """A flow's inputs, as columns to look for: `Order ID` names `order_id`, unless the user chose another heading."""

    def __init__(self, inputs: Mapping[str, Field[Any]], chosen: Mapping[str, str]) -> None:
        if unknown := set(chosen) - set(inputs):
            raise Refused(f"There is no input called {min(unknown)!r}. The inputs are {', '.join(inputs)}.")
        self._headings = {name: chosen.get(name, name) for name in inputs}
        self._required = {name for name, field in inputs.items() if not field.has_default or name in chosen}
        self._exactly = {self._headings[name]: name for name in [*inputs, *chosen]}
        self._loosely = {_normalized(heading): name for heading, name in self._exactly.items() if _normalized(heading)}

    def name_for(self, heading: str) -> str | None:
        return self._exactly.get(heading) or self._loosely.get(_normalized(heading))

    def header(self, line: int, headings: Sequence[str], separator: str = "") -> Header:
        return Header(line, headings, [self.name_for(heading) for heading in headings], separator)

    def choose(self, candidates: Sequence[Header]) -> Header:
        """The first candidate that names every required input. Lines above it are titles."""
        if not candidates:
            raise Refused("The file is empty.")
        for after, header in enumerate(candidates, 1):
            if header.inputs and header.inputs >= self._required and not _is_title(header, candidates[after:]):
                return _refuse_duplicates(header)
        # Rows of free text split in many ways, so only the first few lines may win by their width.
        closest = max(candidates, key=lambda each: (len(each.inputs), each in candidates[:5] and min(each.width, 2)))
        absent = self._required - closest.inputs or self._headings
        missing = ", ".join(heading for name, heading in self._headings.items() if name in absent)
        headings = tuple(filter(None, map(str.strip, closest.headings)))
        found = ", ".join(repr(heading[:40]) for heading in headings[:12])
        finding = f"The file has no column named {missing or 'after an input'}. Line {closest.line} has {found}."
        raise AmbiguousFormat(finding, "columns", headings)


def _is_title(line: Header, below: Sequence[Header]) -> bool:
    """A title can be an input's name too. The real header then follows it directly, or names more inputs."""
    is_followed = any(each.inputs >= line.inputs and each.width > 1 for each in below[:1])
    return line.width == 1 and (is_followed or any(each.inputs > line.inputs for each in below))


def _refuse_duplicates(header: Header) -> Header:
    for name in header.inputs:
        if header.names.count(name) > 1:
            raise Refused(f"Line {header.line}: two columns are named {name}. Rename or delete one.")
    return header


def _normalized(heading: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", heading)).casefold()


class Typed(str):
    """A cell whose value the file format gives, so no convention applies. Its text is what a person would see."""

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
    """A cell that is valid as text but ambiguous as a number: a percentage, or an amount that rows share."""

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
    convention: str = ""  # the convention that would resolve it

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
    """The records that are not empty. Raises `Refused` past the row limit."""
    most = config().max_batch_rows
    count = 0
    for seen, record in enumerate(records, 1):
        if any(map(str.strip, record.cells)):
            count += 1
            yield record
        if count > most or seen - count > SHEET_LINES:
            raise Refused(f"The file has more than {most:,} rows (VIDIMA_MAX_BATCH_ROWS). Split it.")


def _is_header_again(cells: Sequence[str], normalized: list[str]) -> bool:
    pairs = zip_longest(map(_normalized, cells), normalized, fillvalue="")
    return any(normalized) and all(cell == heading for cell, heading in pairs)


def make_table(header: Header, records: Iterable[Record]) -> Table:
    table = Table(header)
    headings = [*map(_normalized, header.headings)]
    positions = {name: position for position, name in enumerate(header.names) if name}
    width = max(position for position, heading in enumerate(header.headings, 1) if heading.strip())
    for line, cells in filled(records):
        if width > 1 and _is_header_again(cells, headings):
            continue  # concatenated exports repeat their header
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
