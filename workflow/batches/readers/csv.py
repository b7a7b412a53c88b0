"""Read CSV, TSV and JSON Lines files.

In a CSV file, the header is the line that names the inputs, and it determines the separator. In JSON Lines, the keys
are the headings.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import webencodings

from workflow.batches.readers.table import (
    LINES_SEARCHED,
    AmbiguousFormat,
    ExpectedColumns,
    Header,
    Problem,
    Record,
    Row,
    Table,
    Typed,
    filled,
    make_table,
)
from workflow.batches.readers.totals import leave_out_totals
from workflow.config import config
from workflow.definition.stored_json import read_json
from workflow.errors import Refused

_LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r\n?|\n)?")
_OPENING_FENCE = re.compile(r"(\s*)```\w*[ \t]*(?=[\r\n])")
COMMENTS = ("#", "//")  # in JSON Lines; no object starts with these

SEPARATORS = ",;\t|"
WHOLE_LINE = "\x1f"  # for a file of one column, where a comma is only a comma
LONGEST_HEADER = 20_000
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # exports use this so that a spreadsheet does not turn 007 into 7

KEYS_LISTED = 200


@dataclass(frozen=True)
class Text:
    """Iterates over lines that end in a line feed, whatever line endings the file has."""

    whole: str

    def __iter__(self) -> Iterator[str]:
        longest = _max_row_length()
        for number, line in enumerate(_LINE.finditer(self.whole), 1):
            if line.end() - line.start() > longest:
                raise _row_too_long(number)
            # A byte-order mark may start any line, because files are sometimes concatenated.
            yield line[1].removeprefix("\ufeff") + ("\n" if line[2] else "")


def read_text(content: bytes, encoding: str) -> Text:
    try:
        "".encode(encoding)  # refuses codecs such as zlib, which are not for text
        whole = decode(content, encoding)
    except LookupError as error:
        raise AmbiguousFormat(f"{encoding} is not the name of a text encoding.", "encoding") from error
    except UnicodeError as error:
        raise AmbiguousFormat(f"The file is not {encoding.upper()} text ({_where(error)}).", "encoding") from error
    if "\0" in whole:
        line = whole.count("\n", 0, whole.index("\0")) + 1
        raise AmbiguousFormat(
            f"The file is not {encoding.upper()} text (line {line} holds a null character).", "encoding"
        )
    return Text(without_fence(whole))


def decode(content: bytes, encoding: str = "utf-8") -> str:
    """A byte-order mark overrides `encoding`."""
    text: str = webencodings.decode(content, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")[0]
    return text


def without_fence(text: str) -> str:
    """Text that was copied from Markdown, without the ``` lines around it. Line numbers stay the same."""
    if (opening := _OPENING_FENCE.match(text)) and text.rstrip().endswith(("\n```", "\r```")):
        return opening[1] + text[opening.end() : text.rindex("```")]
    return text


def _where(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    around = error.object[max(error.start - 20, 0) : error.end + 10]
    return f"at {repr(around).removeprefix('b')}"


def _max_row_length() -> int:
    return 2 * config().max_value_bytes  # room for the largest value, with its quotes and escapes


def _row_too_long(line: int) -> Refused:
    return Refused(f"Line {line} starts a row of over {_max_row_length():,} characters, twice VIDIMA_MAX_VALUE_BYTES.")


def read_csv(text: Text, expected: ExpectedColumns) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _max_row_length()))
    lines = (Record(number, [line[:LONGEST_HEADER]]) for number, line in enumerate(text, 1))
    top = list(islice(filled(lines), LINES_SEARCHED))
    found = expected.choose([_as_header(top[start:], expected) for start in range(len(top))])
    # Spaces around cells are layout only if the header has them too.
    padded = any(heading.strip() and heading != heading.strip() for heading in found.headings)
    separator = found.separator if len(found.headings) > 1 else WHOLE_LINE
    records = _records(text, found.line, separator, padded=padded)
    # Read again, in full and by the rules for quotes.
    table = make_table(expected.choose([expected.header(*next(records), separator)]), records)
    leave_out_totals(table)
    return table


def _as_header(lines: Sequence[Record], expected: ExpectedColumns) -> Header:
    """The row that starts at the first of `lines`. It takes several if a heading holds a line break."""
    text = "".join(line.cells[0] for line in lines)[:LONGEST_HEADER]
    readings = (
        expected.header(lines[0].line, next(csv.reader(io.StringIO(text), delimiter=each)), each) for each in SEPARATORS
    )
    return max(readings, key=lambda header: (len(header.inputs), len(header.headings)))


def _records(text: Text, first: int, separator: str, *, padded: bool) -> Iterator[Record]:
    line = first
    source: list[str] = []  # the lines of one row
    length = 0
    longest = _max_row_length()

    def lines() -> Iterator[str]:
        nonlocal length
        for each in islice(text, first - 1, None):
            if (length := length + len(each)) > longest:
                raise _row_too_long(line)
            source.append(each)
            yield each

    # This reader finds where each row ends. It would drop a misplaced quote, so rows with quotes are read again.
    for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=padded):
        row = "".join(source)
        if '"' in row:
            yield Record(line, _quoted_cells(row, line, separator, padded=padded))
        else:
            yield Record(line, [cell.strip() for cell in cells] if padded else cells)
        line, length = line + len(source), 0
        source.clear()


def _quoted_cells(row: str, line: int, separator: str, *, padded: bool) -> list[str]:
    indent, rest = " *" if padded else "", f"[^{separator}\n]*+"
    cell = rf'{indent}(?P<quoted>"(?:[^"]++|"")*+")(?P<after>{rest})|{rest}'
    row = re.sub(cell, lambda found: _well_quoted(found).strip() if padded else _well_quoted(found), row)
    try:
        cells = next(csv.reader([row], delimiter=separator, strict=True))
    except csv.Error as error:
        raise Refused(
            f"Line {line}: a quoted cell is not closed properly ({error}). Inside quotes, write a quote twice."
        ) from error
    return [found[1] if (found := _TEXT_FORMULA.fullmatch(text)) else text for text in cells]


def _well_quoted(cell: re.Match[str]) -> str:
    """Puts quotes around a cell that was typed with a quotation at its start, as in `"Best" shop`."""
    quoted, after = cell["quoted"], cell["after"]
    if not after:
        return cell[0]
    if after.isspace():
        return quoted
    # These are signs of a quoted cell whose inner quotes were not doubled, or of a quote that was left open.
    if "\n" in quoted or quoted.endswith((' "', '\\"')) or after.count('"') % 2 or after.rstrip().endswith('"'):
        return cell[0]
    return '"' + (quoted + after).replace('"', '""') + '"'


def read_json_lines(text: Text, expected: ExpectedColumns) -> Table:
    keys: dict[str, str] = {}  # by the input that each key names, or else by the key
    rows, problems = [], []
    objects: dict[int, dict[str, str]] = {}
    sent: dict[int, Sequence[str]] = {}
    lines = (Record(number, ["" if line.startswith(COMMENTS) else line]) for number, line in enumerate(text, 1))
    for line, (source,) in filled(lines):
        try:
            members = _members(source)
        except (ValueError, ArithmeticError, RecursionError) as error:
            problems.append(Problem(line, f"not one JSON object: {getattr(error, 'msg', error)}."))
            sent[line] = [source.rstrip("\n")]
            continue
        cells = {}
        objects[line] = {}
        for key, cell in members.items():
            name = expected.name_for(key)
            if name or len(keys) < KEYS_LISTED:
                keys.setdefault(name or f" {key}", key)
            objects[line][name or f" {key}"] = cell
            if name and name in cells:
                problems.append(Problem(line, "two keys name this input.", name))
            if name:
                cells[name] = cell
        rows.append(Row(line, cells))
    if problems and not rows:
        raise Refused(f"{problems[0]} Write each object on one line of its own.")
    sent |= {line: [members.get(key, "") for key in keys] for line, members in objects.items()}
    # As in a file separated by commas, the decimal mark is a point unless a cell shows otherwise.
    return Table(expected.choose([expected.header(rows[0].line, list(keys.values()), ",")]), rows, problems, sent=sent)


def _members(source: str) -> dict[str, str]:
    exact = json.loads(source, parse_float=Decimal, parse_constant=_no_constant, object_pairs_hook=_each_once)
    if not isinstance(exact, dict):
        raise ValueError("it does not start with {")
    # Within a structure, a number is a Decimal only if a float would lose some of it.
    nested = read_json(source) if any(isinstance(value, dict | list) for value in exact.values()) else exact
    return {key: _cell(nested[key] if isinstance(value, dict | list) else value) for key, value in exact.items()}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.strip() else Typed.of(value, value)
    if value is None:
        return Typed.of(None, "")
    return Typed.of(
        value, str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return members


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value; write null")
