"""Convert a file's rows to a flow's inputs, and find every bad row before any starts.

A batch also stores each row's cells for its results. They are content, and are erased with the threads' content.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from types import NoneType
from typing import IO, Any, NamedTuple

from django.db import transaction
from django.db.models import Q, QuerySet

from workflow.batches.readers.cells import BadCell, Reader, cell_reader
from workflow.batches.readers.csv import COMMENTS, read_csv, read_json_lines, read_text
from workflow.batches.readers.table import (
    LINES_SEARCHED,
    Broken,
    Conventions,
    ExpectedColumns,
    Header,
    Problem,
    Table,
    Typed,
)
from workflow.config import config
from workflow.definition.converters import Unstorable
from workflow.definition.state import Field
from workflow.definition.stored_json import Json
from workflow.definition.types import plain_types
from workflow.errors import Refused
from workflow.machine.state import ThreadRecord
from workflow.models.operations import Batch, BatchRow, RowState
from workflow.runtime.flow import Flow

ZIP, OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_IGNORED_PREFIXES = (*COMMENTS, "```")  # lines that may precede JSON

PROBLEMS_SHOWN = 20

_SHOWN_AS_TEXT = re.compile(r"^0\d|%")  # its number alone would look like another value


class Inputs(NamedTuple):
    line: int
    values: dict[str, Any]
    stored: dict[str, Json]  # the same values, as the thread will start from them


@dataclass(frozen=True)
class CheckedFile:
    table: Table
    rows: list[Inputs]  # the good ones
    problems: list[Problem]

    @property
    def bad_lines(self) -> set[int]:
        return {problem.line for problem in self.problems}

    @property
    def ambiguities(self) -> set[str]:
        """The conventions that the user must choose. An ambiguous row is not a bad row, and is never skipped."""
        return {problem.convention for problem in self.problems if problem.convention}

    def listed_problems(self) -> list[str]:
        shown = sorted(sorted(self.problems, key=lambda problem: not problem.convention)[:PROBLEMS_SHOWN])
        more = len(self.problems) - len(shown)
        return [*(f"  {problem}" for problem in shown), *([f"  ... and {more:,} more."] if more else [])]

    def refuse_if_bad(self, *, skip_bad_rows: bool = False) -> None:
        if self.problems and (self.ambiguities or not skip_bad_rows or not self.rows):
            raise Refused("\n".join(["Nothing was started.", *self.listed_problems()]))
        if not self.rows:
            finding = f"The file has no rows below its header on line {self.table.header.line}."
            raise Refused(" ".join([finding, *self.table.notes()]))


def check_file(flow: Flow[Any], content: bytes, conventions: Conventions) -> CheckedFile:
    inputs = {name: field for name, field in flow.fields.items() if field.rule == "input"}
    table = _read_table(content, ExpectedColumns(inputs, conventions.columns), conventions)
    rows = [Inputs(row.line, {}, {}) for row in table.rows]
    problems = list(table.problems)
    for name in table.columns:
        problems += _fill_in(rows, table, inputs[name], conventions)
    bad_lines = {problem.line for problem in problems}
    return CheckedFile(table, [row for row in rows if row.line not in bad_lines], sorted(problems))


def read_within_limit(file: IO[bytes]) -> bytes:
    limit = config().max_batch_bytes
    content = file.read(limit + 1)
    if len(content) > limit:
        raise Refused(f"The file is larger than {limit:,} bytes (VIDIMA_MAX_BATCH_BYTES). Split it.")
    return content


def _read_table(content: bytes, expected: ExpectedColumns, conventions: Conventions) -> Table:
    """The format is detected from the first bytes, because a file name can be wrong and standard input has none."""
    if content.startswith(ZIP):
        from workflow.batches.readers.xlsx import read_xlsx  # slow to import

        return read_xlsx(content, expected, sheet=conventions.sheet)
    if content.startswith(OLD_OFFICE):
        raise Refused("The file is an old xls workbook, or has a password. Save it as xlsx without one, or as CSV.")
    text = read_text(content, conventions.encoding)
    start = "".join(line[:200] for line in islice(text, LINES_SEARCHED) if not line.startswith(_IGNORED_PREFIXES))
    if re.match(r"\s*\[\s*\{", start):
        raise Refused("The file is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    return (read_json_lines if re.match(r"\s*\{\s*[\"'}]", start) else read_csv)(text, expected)


def _fill_in(rows: list[Inputs], table: Table, field: Field[Any], conventions: Conventions) -> list[Problem]:
    column = [row.cells.get(field.name, "") for row in table.rows]
    read = cell_reader(field, column, conventions, separator=table.header.separator)
    kinds = plain_types(field.annotation)
    problems = []
    for row, cell in zip(rows, column, strict=True):
        try:
            if cell.strip():
                value = _read(cell, read)
            elif isinstance(cell, Typed) and type(cell.value) in kinds:  # an explicit "" or null in JSON
                value = cell.value
            elif field.has_default:
                continue
            elif NoneType in kinds:
                value = None
            else:
                raise BadCell("the cell is empty.")
            row.values[field.name] = typed = field.codec.parse(value)
            row.stored[field.name] = field.codec.store([typed])[0]
        except (BadCell, Unstorable) as error:
            problems.append(Problem(row.line, str(error), field.name, getattr(error, "convention", "")))
    return problems


def _read(cell: str, read: Reader) -> object:
    if isinstance(cell, Broken):
        raise BadCell(str(cell))
    return read(cell)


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
        sent: dict[str, Json] = {"cells": [_stored_cell(cell, read.get(name or "")) for cell, name in pairs]}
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


def _stored_cell(cell: str, read_as: Any) -> Json:
    """The input's type says whether a cell is a number. Where no input read it, the file's format says."""
    value = read_as
    if value is None and isinstance(cell, Typed) and not _SHOWN_AS_TEXT.search(cell):
        value = cell.value
    return [storable(cell), str(value)] if cell.strip() and type(value) in (int, float, Decimal) else storable(cell)


def erase_cells(thread: ThreadRecord) -> None:
    """Runs in the erasure's transaction."""
    own = BatchRow.objects.filter(thread=thread.id)
    forget_rows(own)
    # A row that never started may be about the same person: this thread may be its corrected copy.
    older = Q(flow=thread.flow, created_at__lte=thread.created_at)
    batches = Batch.objects.filter(older | Q(id__in=own.values("batch")))
    without_thread = BatchRow.objects.filter(thread=None, sent__isnull=False, batch__in=batches)
    forget_rows(without_thread.exclude(state=RowState.PENDING))
    # Rows of an interrupted command. If it is run again, their digests are computed again.
    without_thread.filter(state=RowState.PENDING, held=None).update(sent=None, digest=None)


def forget_rows(rows: QuerySet[BatchRow]) -> None:
    """Erase the cells and also the digest, which anyone who may upload a file could use to confirm a guess."""
    forget_file_names(rows)
    rows.update(sent=None, digest="")


@transaction.atomic
def forget_file_names(rows: QuerySet[BatchRow]) -> None:
    """A file may be named after the customer of any of its rows.

    An erasure has locked a thread, so it must not wait for a batch. `forget_content` finds one that was locked.
    """
    named = Batch.objects.filter(id__in=rows.values("batch")).exclude(name="")
    if free := list(named.select_for_update(no_key=True, skip_locked=True).values_list("id", flat=True)):
        Batch.objects.filter(id__in=free).update(name="")
