"""Results as files. In those for spreadsheets, nothing that a person or a model wrote can become a formula."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import reduce
from itertools import count
from typing import Any

from workflow.batches.results import OWN_COLUMNS, Cell, StateColumn, results, state_columns
from workflow.models.batch import Batch
from workflow.rules.actors import Actor
from workflow.spreadsheets import defused
from workflow.web.content_access import record_export

LONGEST_CELL = 32_767  # Excel's limit
MOST_DIGITS = 15  # that a spreadsheet keeps of a number
MOST_PLACES = 30  # that it shows
CUT = "… (cut; the JSON Lines results have all of it)"

_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class _Number(Decimal):
    """Written in full, where a Decimal would use an exponent."""

    def __str__(self) -> str:
        return f"{self:f}" if abs(self.adjusted()) <= MOST_PLACES else super().__str__()


Value = str | _Number


def _as_json_lines(batch: Batch) -> Iterator[bytes]:
    headings = _distinct(batch.headings or [])
    for cells, result in results(batch):
        sent = {heading: cell.text for heading, cell in zip(headings, cells, strict=False)}
        yield f"{json.dumps(result | {'file': sent})}\n".encode()


def _as_csv(batch: Batch) -> Iterator[bytes]:
    yield "\ufeff".encode()  # or Excel reads it in the local code page
    for values in _table(batch):
        line = io.StringIO()
        cells = [defused(value) if isinstance(value, str) else value for value in values]
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
        yield line.getvalue().encode()


def _as_xlsx(batch: Batch) -> Iterator[bytes]:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def text_cell(text: str) -> Any:
        escaped = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        cell = WriteOnlyCell(
            sheet, escaped if len(escaped) <= LONGEST_CELL else escaped[: LONGEST_CELL - len(CUT)] + CUT
        )
        cell.data_type = "s"
        return cell

    def number_cell(number: _Number) -> Any:
        digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
        if len(digits) > MOST_DIGITS or not -MOST_DIGITS < number.adjusted() < MOST_DIGITS:
            return text_cell(str(number))
        cell = WriteOnlyCell(sheet, float(number))
        places = min(len(str(number).partition(".")[2]), MOST_PLACES)
        cell.number_format = f"0.{'0' * places}".rstrip(".")
        return cell

    def cell_for(value: Value) -> Any:
        if isinstance(value, _Number):
            return number_cell(value)
        return text_cell(value) if value else None

    with tempfile.TemporaryFile() as file:
        try:
            for values in _table(batch):
                sheet.append(list(map(cell_for, values)))
        finally:
            book.save(file)  # which also deletes the sheet's own temporary file
        file.seek(0)
        yield from iter(lambda: file.read(1 << 16), b"")


FORMATS: dict[str, Callable[[Batch], Iterator[bytes]]] = {"xlsx": _as_xlsx, "csv": _as_csv, "jsonl": _as_json_lines}


def export_results(batch: Batch, kind: str, *, by: Actor) -> Iterator[bytes]:
    """The export is on record before its first byte is made."""
    record_export(by, "batch results", batch=str(batch.id))
    return FORMATS[kind](batch)


def _table(batch: Batch) -> Iterator[list[Value]]:
    """The line, the file's own columns, what became of the row, and its thread's state."""
    line, *outcome = OWN_COLUMNS
    headings = _distinct([f"file.{each}" if each in OWN_COLUMNS else each for each in batch.headings or []])
    columns = state_columns(batch)
    names = [".".join(column.path) for column in columns]
    taken = {*OWN_COLUMNS, *headings}
    yield [*_distinct([line, *headings, *outcome, *(f"state.{name}" if name in taken else name for name in names)])]
    for cells, result in results(batch):
        sent = [*map(_sent_value, cells), *[""] * len(headings)][: len(headings)]
        own = [_value(result[name], is_decimal=name == "cost_usd") for name in outcome]
        yield [_value(result[line]), *sent, *own, *(_state_value(result["state"], column) for column in columns)]


def _distinct(headings: list[str]) -> list[str]:
    """No two columns share a name, so a program can read them by name."""
    names: dict[str, None] = {}
    repeats = count(2)
    for position, heading in enumerate(headings, 1):
        name = first = heading or f"column {position}"
        while name in names:
            name = f"{first} ({next(repeats)})"
        names[name] = None
    return list(names)


def _sent_value(cell: Cell) -> Value:
    return cell.text if cell.number is None or not cell.number.is_finite() else _Number(cell.number)


def _state_value(state: dict[str, Any], column: StateColumn) -> Value:
    return _value(reduce(_member, column.path, state), is_decimal=column.is_decimal)


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else value


def _value(value: object, *, is_decimal: bool = False) -> Value:
    if value is None:
        return ""
    if type(value) in (int, float) or (is_decimal and isinstance(value, str)):
        number = _Number(str(value))
        return number if number.is_finite() else str(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
