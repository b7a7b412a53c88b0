"""Turns a table into a flow's inputs, and finds every bad row before any starts."""

from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

from workflow.batches.readers.cells import BadCell, Reader, cell_reader
from workflow.batches.readers.files import read_table
from workflow.batches.readers.table import Broken, Conventions, Problem, Table, Typed, Wanted
from workflow.definition.annotations import plain_types
from workflow.definition.converters import Unstorable
from workflow.definition.fields import Field
from workflow.definition.flow import Flow
from workflow.definition.stored_json import Json
from workflow.errors import Refused

PROBLEMS_SHOWN = 20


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
    def doubts(self) -> set[str]:
        """The conventions that must be named. A row that reads two ways is not bad, and is never skipped."""
        return {problem.convention for problem in self.problems if problem.convention}

    def listed_problems(self) -> list[str]:
        shown = sorted(sorted(self.problems, key=lambda problem: not problem.convention)[:PROBLEMS_SHOWN])
        more = len(self.problems) - len(shown)
        return [*(f"  {problem}" for problem in shown), *([f"  ... and {more:,} more."] if more else [])]

    def refuse_if_bad(self, *, skip_bad_rows: bool = False) -> None:
        if self.problems and (self.doubts or not skip_bad_rows or not self.rows):
            raise Refused("\n".join(["Nothing was started.", *self.listed_problems()]))
        if not self.rows:
            finding = f"The file has no rows below its header on line {self.table.header.line}."
            raise Refused(" ".join([finding, *self.table.notes()]))


def check_file(flow: Flow[Any], content: bytes, conventions: Conventions) -> CheckedFile:
    inputs = {name: field for name, field in flow.fields.items() if field.rule == "input"}
    table = read_table(content, Wanted(inputs, conventions.columns), conventions)
    rows = [Inputs(row.line, {}, {}) for row in table.rows]
    problems = list(table.problems)
    for name in table.columns:
        problems += _fill_in(rows, table, inputs[name], conventions)
    bad_lines = {problem.line for problem in problems}
    return CheckedFile(table, [row for row in rows if row.line not in bad_lines], sorted(problems))


def _fill_in(rows: list[Inputs], table: Table, field: Field[Any], conventions: Conventions) -> list[Problem]:
    column = [row.cells.get(field.name, "") for row in table.rows]
    read = cell_reader(field, column, conventions, separator=table.header.separator)
    kinds = plain_types(field.annotation)
    problems = []
    for row, cell in zip(rows, column, strict=True):
        try:
            if cell.strip():
                value = _read(cell, read)
            elif isinstance(cell, Typed) and type(cell.value) in kinds:  # JSON's "" or null, which is said outright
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
