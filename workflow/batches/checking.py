"""Turns a table into a flow's inputs, and finds every bad row before any starts."""

from dataclasses import dataclass
from types import NoneType
from typing import Any, BinaryIO, NamedTuple

from workflow.batches.cells import BadCell, Conventions, cell_reader, plain_types
from workflow.batches.csv_file import read_csv
from workflow.batches.table import Problem, Table
from workflow.config import config
from workflow.definition.codec import Unstorable
from workflow.definition.fields import Field
from workflow.definition.flow import Flow
from workflow.errors import Refused

PROBLEMS_SHOWN = 20


class Inputs(NamedTuple):
    line: int
    values: dict[str, Any]


@dataclass(frozen=True)
class CheckedFile:
    table: Table
    rows: list[Inputs]
    problems: list[Problem]

    def refuse_if_bad(self) -> None:
        if self.problems:
            lines = [f"  Line {line}: {text}" for line, text in self.problems[:PROBLEMS_SHOWN]]
            more = len(self.problems) - len(lines)
            raise Refused("\n".join(["Nothing was started.", *lines, *([f"  ... and {more:,} more."] if more else [])]))
        if not self.rows:
            raise Refused(f"The file has no rows below its header on line {self.table.header_line}.")


def check_file(flow: Flow[Any], file: BinaryIO, conventions: Conventions) -> CheckedFile:
    limit = config().max_batch_bytes
    content = file.read(limit + 1)
    if len(content) > limit:
        raise Refused(f"The file is larger than {limit:,} bytes (VIDIMA_MAX_BATCH_BYTES). Split it.")
    inputs = {name: field for name, field in flow.fields.items() if field.rule == "input"}
    table = read_csv(content, inputs, encoding=conventions.encoding)

    rows, problems = [Inputs(row.line, {}) for row in table.rows], list(table.problems)
    for name in table.columns:
        problems += _fill_in(rows, table, inputs[name], conventions)
    bad_lines = {problem.line for problem in problems}
    return CheckedFile(table, [row for row in rows if row.line not in bad_lines], sorted(problems))


def _fill_in(rows: list[Inputs], table: Table, field: Field[Any], conventions: Conventions) -> list[Problem]:
    column = [row.cells[field.name] for row in table.rows]
    read = cell_reader(field.annotation, column, conventions, decimal_comma_likely=table.decimal_comma_likely)
    problems = []
    for row, text in zip(rows, column, strict=True):
        try:
            if text.strip():
                row.values[field.name] = field.codec.parse(read(text))
                field.codec.encode([row.values[field.name]])
            elif not field.has_default:
                row.values[field.name] = _nothing(field)
        except (BadCell, Unstorable) as error:
            problems.append(Problem(row.line, f"{field.name}: {error}"))
    return problems


def _nothing(field: Field[Any]) -> object:
    if NoneType not in plain_types(field.annotation):
        raise BadCell("the cell is empty.")
    return None
