"""Writes rows as CSV or as a workbook. No text in them can become a spreadsheet formula."""

import csv
import io
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

LONGEST_CELL, MAX_ROWS = 32_767, 1_048_576  # Excel's limits
_MAX_DIGITS = 15  # a spreadsheet's precision
_MAX_DECIMAL_PLACES = 30  # the most that a spreadsheet shows

_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
# The signs in full width too. LibreOffice drops a NUL before it looks for one.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[-=+@\uff1d\uff0b\uff0d\uff20]")
# Where the separator is a semicolon, as in much of Europe, a spreadsheet ignores these quotes, and starts a cell in a
# text. There the other signs count only before a function or a link to a program, so a list keeps its dashes.
_LATER_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[ "\x00]*+(=|[-+@][^;\t\r\n]*?(\w\(|\|)))')
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Number(Decimal):
    """Written in full, where a Decimal would use an exponent."""

    def __str__(self) -> str:
        return f"{self:f}" if abs(self.adjusted()) <= _MAX_DECIMAL_PLACES else super().__str__()


Value = str | Number | datetime


def escape_formula(text: str) -> str:
    """Put a quote wherever a spreadsheet could start to read a formula."""
    text = _LATER_FORMULA.sub("'", text)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def as_csv(rows: Iterable[Sequence[Value]]) -> Iterator[bytes]:
    def cell_for(value: Value) -> str | Number:
        if isinstance(value, datetime):
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
        return escape_formula(value) if isinstance(value, str) else value

    yield "\ufeff".encode()  # or Excel reads it in the local code page
    for values in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(cell_for, values))
        yield line.getvalue().encode()


def as_workbook(
    rows: Iterable[Sequence[Value]], *, title: str, uncut: str, widths: Sequence[int] = ()
) -> Iterator[bytes]:
    """`uncut` ends a text that is too long for a cell, and says where all of it is. Times are written in UTC."""
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    sheet = book.create_sheet(title)
    sheet.freeze_panes = "A2"
    for column, width in enumerate(widths, 1):
        sheet.column_dimensions[get_column_letter(column)].width = width
    ending = f"… (cut; {uncut})"

    def text_cell(text: str) -> Any:
        escaped = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        cell = WriteOnlyCell(
            sheet, escaped if len(escaped) <= LONGEST_CELL else escaped[: LONGEST_CELL - len(ending)] + ending
        )
        cell.data_type = "s"
        return cell

    def number_cell(number: Number) -> Any:
        digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
        if len(digits) > _MAX_DIGITS or not -_MAX_DIGITS < number.adjusted() < _MAX_DIGITS:
            return text_cell(str(number))
        cell = WriteOnlyCell(sheet, float(number))
        places = min(len(str(number).partition(".")[2]), _MAX_DECIMAL_PLACES)
        cell.number_format = f"0.{'0' * places}".rstrip(".")
        return cell

    def cell_for(value: Value) -> Any:
        if isinstance(value, Number):
            return number_cell(value)
        if isinstance(value, datetime):
            return value.astimezone(UTC).replace(tzinfo=None, microsecond=0)
        return text_cell(value) if value else None

    with tempfile.TemporaryFile() as file:
        try:
            for values in rows:
                sheet.append(list(map(cell_for, values)))
        finally:
            book.save(file)  # which also deletes the sheet's own temporary file
        file.seek(0)
        yield from iter(lambda: file.read(1 << 16), b"")
