"""Separated text as people save it. The inputs' names show which line is the header, and the header which separator."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from workflow.batches.readers.table import LINES_SEARCHED, Header, Record, Table, Wanted, filled, make_table
from workflow.batches.readers.text import Text, longest_row, too_long
from workflow.batches.readers.totals import leave_out_totals
from workflow.errors import Refused

SEPARATORS = ",;\t|"
WHOLE_LINE = "\x1f"  # for a file of one column, where a comma is only a comma
LONGEST_HEADER = 20_000
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how exports keep a spreadsheet from making 7 of 007


def read_csv(text: Text, wanted: Wanted) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), longest_row()))
    lines = (Record(number, [line[:LONGEST_HEADER]]) for number, line in enumerate(text, 1))
    found = wanted.choose([_as_header(line, wanted) for line in islice(filled(lines), LINES_SEARCHED)])
    # Spaces around cells are layout only if the header has them too.
    padded = any(heading.strip() and heading != heading.strip() for heading in found.headings)
    separator = found.separator if len(found.headings) > 1 else WHOLE_LINE
    records = _records(text, found.line, separator, padded=padded)
    # Read again in full, since a heading may hold a line break.
    table = make_table(wanted.choose([wanted.header(*next(records), separator)]), records)
    leave_out_totals(table)
    return table


def _as_header(line: Record, wanted: Wanted) -> Header:
    readings = (wanted.header(line.line, next(csv.reader(line.cells, delimiter=each)), each) for each in SEPARATORS)
    return max(readings, key=lambda header: (len(header.inputs), len(header.headings)))


def _records(text: Text, first: int, separator: str, *, padded: bool) -> Iterator[Record]:
    line = first
    source: list[str] = []  # the lines of one row
    length = 0
    longest = longest_row()

    def lines() -> Iterator[str]:
        nonlocal length
        for each in islice(text, first - 1, None):
            if (length := length + len(each)) > longest:
                raise too_long(line)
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
