"""A workbook's cell as text, with the value that its type gives it."""

import re
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from openpyxl.utils.escape import unescape

from workflow.batches.table import Broken, Typed


def cell_text(cell: Any, *, is_formula: bool) -> str:
    value = cell.value
    if value is None:
        never_run = is_formula and cell.data_type == "n"
        return Broken("its formula has no saved result. Open the workbook and save it again.") if never_run else ""
    if cell.data_type == "e":
        return Broken(f"the cell shows the error {value!r}.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return Typed.of(value, str(value).upper())
    if isinstance(value, int | float):
        # A spreadsheet shows fifteen digits. Those after them are the noise of binary fractions.
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        zeros = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return Typed.of(number, f"{number:f}".zfill(zeros))
    is_day = isinstance(value, datetime) and value.time() == time()
    return Typed.of(value, str(value.date() if is_day else value))
