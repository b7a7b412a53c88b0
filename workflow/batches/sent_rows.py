"""What a batch keeps of each row as it was sent, so that its results can be matched to the file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from workflow.batches.checking import CheckedFile
from workflow.batches.readers.table import Header, Typed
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
        read = values.get(line, {})
        pairs = zip(_fitted(cells, table.header), table.header.names, strict=False)
        sent: dict[str, Json] = {"cells": [_kept(cell, read.get(name or "")) for cell, name in pairs]}
        if line in problems:
            sent["problem"] = storable(" ".join(problems[line]))
        yield line, sent


def storable(text: str) -> str:
    """JSON Lines can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def _fitted(cells: Sequence[str], header: Header) -> Sequence[str]:
    """Cells beyond the last heading are joined to the last cell."""
    width = len(header.headings)
    if not any(map(str.strip, cells[width:])):
        return cells[:width]
    return [*cells[: width - 1], (header.separator or ",").join(cells[width - 1 :])]


def _kept(cell: str, read_as: Any) -> Json:
    """The input's type says whether a cell is a number. Where no input read it, the file's format says."""
    value = read_as
    if value is None and isinstance(cell, Typed) and not _SHOWN_AS_TEXT.search(cell):
        value = cell.value
    return [storable(cell), str(value)] if cell.strip() and type(value) in (int, float, Decimal) else storable(cell)
