"""Separated text as people save it. The inputs' names show which line is the header, and the header which separator."""

import csv
import io
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from workflow.batches.table import Record, Table, filled, make_table, match_columns
from workflow.definition.fields import Field
from workflow.errors import Refused

SEPARATORS = ",;\t|"
WHOLE_LINE = "\x1f"  # for a file of one column, where a comma is only a comma
LINES_SEARCHED = 50


class Header(NamedTuple):
    record: Record
    separator: str
    inputs: frozenset[str]


def read_csv(content: bytes, wanted: Mapping[str, Field[Any]], *, encoding: str = "utf-8") -> Table:
    text = _decode(content, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, wanted)
    headings = header.record.cells
    padded = any(heading.strip() and heading != heading.strip() for heading in headings)
    separator = header.separator if len(headings) > 1 else WHOLE_LINE
    table = make_table(*_from_line(header.record.line, text, separator, padded=padded), wanted)
    table.decimal_comma_likely = separator == ";"
    return table


def _decode(content: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except LookupError as error:
        raise Refused(f"{encoding} is not the name of a text encoding. Usual ones: utf-8, cp1252, utf-16.") from error
    except UnicodeError as error:
        raise Refused(
            f"The file is not {encoding.upper()} text ({error}). Save it as CSV UTF-8, or name its encoding, as in"
            " --encoding cp1252 or --encoding utf-16."
        ) from error


def _find_header(text: str, wanted: Mapping[str, Field[Any]]) -> Header:
    lines = (Record(number, [line]) for number, line in enumerate(io.StringIO(text), 1))
    candidates = [_as_header(line, wanted) for line in islice(filled(lines), LINES_SEARCHED)]
    if not candidates:
        raise Refused("The file is empty.")
    required = {name for name, field in wanted.items() if not field.has_default}
    for header, below in zip(candidates, [*candidates[1:], None], strict=True):
        # A title can be an input's name too. The real header then follows it.
        is_title = below and below.inputs >= header.inputs and len(below.record.cells) > 1 == len(header.record.cells)
        if header.inputs and header.inputs >= required and not is_title:
            return header
    closest = max(candidates, key=lambda header: len(header.inputs))
    missing = ", ".join(name for name in wanted if name in required - closest.inputs or not required)
    found = ", ".join(repr(cell[:40]) for cell in closest.record.cells[:12])
    raise Refused(
        f"The file has no column named {missing or 'after an input'}. Line {closest.record.line} has {found}."
    )


def _as_header(line: Record, wanted: Mapping[str, Field[Any]]) -> Header:
    readings = []
    for separator in SEPARATORS:
        cells = next(csv.reader(line.cells, delimiter=separator))
        inputs = frozenset(filter(None, match_columns(cells, wanted)))
        readings.append(Header(Record(line.line, cells), separator, inputs))
    return max(readings, key=lambda header: (len(header.inputs), len(header.record.cells)))


def _from_line(first: int, text: str, separator: str, *, padded: bool) -> tuple[Record, Iterator[Record]]:
    """The header, and the records below it. Spaces around cells are layout only if the header has them too."""
    lines = islice(io.StringIO(text), first - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)

    def records() -> Iterator[Record]:
        line = first
        try:
            for cells in reader:
                yield Record(line, [cell.strip() for cell in cells] if padded else cells)
                line = first + reader.line_num
        except csv.Error as error:
            raise Refused(
                f"Line {line}: a quoted cell is not closed properly ({error}). Inside quotes, write a quote twice."
            ) from error

    below = records()
    return next(below), below
