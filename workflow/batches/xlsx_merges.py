"""A cell that is merged down over several rows belongs to each of them, though the file keeps it in the first."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from openpyxl.utils import column_index_from_string

from workflow.batches.table import Record

_MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)""")


def filled_down(sheet: Any, records: Iterable[Record]) -> Iterator[Record]:
    merges = defaultdict(list)
    with sheet._get_source() as source:  # a streamed sheet has no public way to its merges
        for found in _MERGE.finditer(source.read()):
            merges[int(found[2])].append((column_index_from_string(found[1].decode()) - 1, int(found[3])))
    carried: dict[int, tuple[int, str]] = {}  # by column: the last line of its merge, and its cell
    for line, cells in records:
        carried |= {column: (last, cells[column]) for column, last in merges.get(line, ()) if column < len(cells)}
        covering = {column: cell for column, (last, cell) in carried.items() if line <= last}
        yield Record(line, [covering.get(column, cell) for column, cell in enumerate(cells)])
