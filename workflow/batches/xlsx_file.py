"""An Excel workbook, read as a stream: the one visible sheet that has the inputs' columns."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from workflow.batches.conventions import Unclear
from workflow.batches.headers import LINES_SEARCHED, Header, Wanted
from workflow.batches.table import Record, Table, filled, make_table
from workflow.batches.xlsx_cells import cell_text
from workflow.batches.xlsx_merges import filled_down
from workflow.batches.xlsx_opening import open_workbook
from workflow.config import config
from workflow.errors import Refused

COLUMNS_READ = 256

# It warns of each feature that it would lose on saving.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.(reader|styles|worksheet\._reader)")


def read_xlsx(content: bytes, wanted: Wanted, *, sheet: str | None) -> Table:
    try:
        return _read(content, wanted, sheet)
    except (Refused, MemoryError):
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in zipfile, the XML parser or openpyxl
        finding = f"The file is not a readable xlsx workbook ({type(error).__name__})."
        raise Refused(f"{finding} Save it again as xlsx, or as CSV UTF-8.") from error


def _read(content: bytes, wanted: Wanted, named: str | None) -> Table:
    workbook = open_workbook(content, results=False)
    sheets = {each.title: each for each in workbook.worksheets if each.sheet_state == "visible"}
    if named and named not in sheets:
        raise Unclear(f"The sheets are {', '.join(sheets)}, and none is {named!r}.", "sheet", tuple(sheets))
    headers: dict[str, Header] = {}
    refusals = []
    for title in [named] if named else sheets:
        top = islice(filled(_records(content, sheets[title], COLUMNS_READ)), LINES_SEARCHED)
        try:
            headers[title] = wanted.choose([wanted.header(*record) for record in top])
        except Refused as refusal:
            refusals.append(refusal)
    if len(headers) > 1:
        raise Unclear(f"Several sheets have these columns: {', '.join(headers)}.", "sheet", tuple(sheets))
    if not headers:
        raise max(refusals, key=lambda refusal: isinstance(refusal, Unclear))

    ((title, header),) = headers.items()
    width = max(position for position, heading in enumerate(header.headings, 1) if heading.strip())
    header = wanted.header(header.line, header.headings[:width])
    below = islice(_records(content, sheets[title], width), header.line, None)
    table = make_table(header, filled_down(sheets[title], below))
    if len(sheets) > 1:
        table.sheet = title
        table.sheets = tuple(sheets)
    return table


def _rows(sheet: Any, width: int) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write a size that leaves rows out
    yield from sheet.iter_rows(max_col=width)


def _records(content: bytes, sheet: Any, width: int) -> Iterator[Record]:
    """Formulas are read beside their results, since one that was never worked out would pass for an empty cell."""
    results = None
    results_at = 0
    room = config().max_batch_bytes
    for line, cells in enumerate(_rows(sheet, width), 1):
        if formulas := [cell.data_type == "f" for cell in cells if cell.value is not None]:
            shown = cells
            if any(formulas):
                results = results or _rows(open_workbook(content, results=True)[sheet.title], width)
                shown = next(islice(results, line - results_at - 1, None))
                results_at = line
            texts = [cell_text(each, is_formula=cell.data_type == "f") for cell, each in zip(cells, shown, strict=True)]
            # A workbook stores a repeated text once, so its size does not bound that of its rows.
            if (room := room - sum(map(len, texts))) < 0:
                raise Refused(f"The sheet holds over {config().max_batch_bytes:,} characters (VIDIMA_MAX_BATCH_BYTES).")
        yield Record(line, texts if formulas else ())
