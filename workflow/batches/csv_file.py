"""Separated text as people save it. The inputs' names show which line is the header, and the header which separator."""

import csv
from collections.abc import Iterator
from itertools import islice

from workflow.batches.headers import LINES_SEARCHED, Header, Wanted
from workflow.batches.table import Record, Table, filled, make_table
from workflow.batches.text import Text, longest_row, too_long
from workflow.errors import Refused

SEPARATORS = ",;\t|"
WHOLE_LINE = "\x1f"  # for a file of one column, where a comma is only a comma
LONGEST_HEADER = 20_000


def read_csv(text: Text, wanted: Wanted) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), longest_row()))
    lines = (Record(number, [line[:LONGEST_HEADER]]) for number, line in enumerate(text, 1))
    found = wanted.choose([_as_header(line, wanted) for line in islice(filled(lines), LINES_SEARCHED)])
    # Spaces around cells are layout only if the header has them too.
    padded = any(heading.strip() and heading != heading.strip() for heading in found.headings)
    separator = found.separator if len(found.headings) > 1 else WHOLE_LINE
    records = _records(text, found.line, separator, padded=padded)
    # Read again in full, since a heading may hold a line break.
    return make_table(wanted.choose([wanted.header(*next(records), separator)]), records)


def _as_header(line: Record, wanted: Wanted) -> Header:
    readings = (wanted.header(line.line, next(csv.reader(line.cells, delimiter=each)), each) for each in SEPARATORS)
    return max(readings, key=lambda header: (len(header.inputs), len(header.headings)))


def _records(text: Text, first: int, separator: str, *, padded: bool) -> Iterator[Record]:
    line = first
    length = 0
    longest = longest_row()

    def lines() -> Iterator[str]:
        nonlocal length
        for each in islice(text, first - 1, None):
            if (length := length + len(each)) > longest:
                raise too_long(line)
            yield each

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            yield Record(line, [cell.strip() for cell in cells] if padded else cells)
            line, length = first + reader.line_num, 0
    except csv.Error as error:
        raise Refused(
            f"Line {line}: a quoted cell is not closed properly ({error}). Inside quotes, write a quote twice."
        ) from error
