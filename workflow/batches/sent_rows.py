"""What a batch keeps of each row as it was sent, so that its results can be matched to the file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from workflow.batches.checking import CheckedFile
from workflow.batches.table import Header, Typed
from workflow.definition.stored_json import Json

_SHOWN_AS_TEXT = re.compile(r"^0\d|%")  # its number alone would look like another value


def sent_rows(checked: CheckedFile) -> Iterator[tuple[int, dict[str, Json]]]:
    """By line: the text of each cell, the number in those that hold one, and what is wrong with the row."""
    table = checked.table
    values = {row.line: row.values for row in checked.rows}
    problems = defaultdict(list)
    for problem in checked.problems:
        problems[problem.line].append(f"{problem.input}: {problem.text}" if problem.input else problem.text)
    for line, cells in table.sent.items():
        fitted = _fitted(cells, table.header)
        pairs = zip(fitted, table.header.names, strict=False)
        numbers = (_number(cell, values.get(line, {}).get(name or "")) for cell, name in pairs)
        kept = [
            str(cell) if number is None else [str(cell), str(number)]
            for cell, number in zip(fitted, numbers, strict=True)
        ]
        yield line, {"cells": kept, **({"problem": " ".join(problems[line])} if line in problems else {})}


def _fitted(cells: Sequence[str], header: Header) -> Sequence[str]:
    """Cells beyond the last heading are joined to the last cell."""
    width = len(header.headings)
    if not any(map(str.strip, cells[width:])):
        return cells[:width]
    return [*cells[: width - 1], (header.separator or ",").join(cells[width - 1 :])]


def _number(cell: str, read_as: Any) -> Decimal | None:
    """The input's type says whether a cell is a number. Where no input read it, the file's format says."""
    value = read_as
    if value is None and isinstance(cell, Typed) and not _SHOWN_AS_TEXT.search(cell):
        value = cell.value
    return Decimal(str(value)) if cell.strip() and type(value) in (int, float, Decimal) else None
