"""Results as files. In those for spreadsheets, nothing that a person or a model wrote can become a formula."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from workflow.batches.results import OWN_COLUMNS, results, state_columns
from workflow.models.batch import Batch
from workflow.rules.actors import Actor
from workflow.spreadsheets import defused
from workflow.web.content_access import record_export

LONGEST_CELL = 32_767  # Excel's limit
CUT = "… (cut; the JSON Lines results have all of it)"

_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _as_json_lines(batch: Batch) -> Iterator[bytes]:
    return (f"{json.dumps(result)}\n".encode() for result in results(batch))


def _as_csv(batch: Batch) -> Iterator[bytes]:
    yield "\ufeff".encode()  # or Excel reads it in the local code page
    for cells in _table(batch):
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(defused, cells))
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

    with tempfile.TemporaryFile() as file:
        try:
            for cells in _table(batch):
                sheet.append([text_cell(text) if text else None for text in cells])
        finally:
            book.save(file)  # which also deletes the sheet's own temporary file
        file.seek(0)
        yield from iter(lambda: file.read(1 << 16), b"")


FORMATS: dict[str, Callable[[Batch], Iterator[bytes]]] = {"xlsx": _as_xlsx, "csv": _as_csv, "jsonl": _as_json_lines}


def export_results(batch: Batch, kind: str, *, by: Actor) -> Iterator[bytes]:
    """The export is on record before its first byte is made."""
    record_export(by, "batch results", batch=str(batch.id))
    return FORMATS[kind](batch)


def _table(batch: Batch) -> Iterator[list[str]]:
    paths = state_columns(batch)
    names = [".".join(path) for path in paths]
    yield [*OWN_COLUMNS, *(f"state.{name}" if name in OWN_COLUMNS else name for name in names)]
    for result in results(batch):
        values = (reduce(_member, path, result["state"]) for path in paths)
        yield [_text(value) for value in (*(result[name] for name in OWN_COLUMNS), *values)]


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else value


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
