"""A file's cells under the inputs they belong to, whatever the file's format."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workflow.config import config
from workflow.errors import Refused


class Record(NamedTuple):
    line: int
    cells: Sequence[str]


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]


class Problem(NamedTuple):
    line: int
    text: str


@dataclass
class Table:
    header_line: int
    columns: Sequence[str]
    ignored_columns: Sequence[str]
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    decimal_comma_likely: bool = False


def match_columns(headings: Sequence[str], inputs: Collection[str]) -> list[str | None]:
    """The input that each heading names, if any: `Order ID` names `order_id`."""
    by_spelling = {_plain(name): name for name in inputs}
    return [heading if heading in inputs else by_spelling.get(_plain(heading)) for heading in headings]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


def filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record.cells)))


def make_table(header: Record, records: Iterable[Record], inputs: Collection[str]) -> Table:
    names = match_columns(header.cells, inputs)
    positions = {name: position for position, name in enumerate(names) if name}
    for name in positions:
        if names.count(name) > 1:
            raise Refused(f"Line {header.line}: two columns are named {name}. Rename or delete one.")
    ignored = [heading.strip() for heading, name in zip(header.cells, names, strict=True) if not name]
    table = Table(header.line, list(positions), [heading for heading in ignored if heading])

    width = max(position for position, heading in enumerate(header.cells, 1) if heading.strip())
    for count, (line, cells) in enumerate(filled(records), 1):
        if count > config().max_batch_rows:
            raise Refused(f"The file has more than {config().max_batch_rows:,} rows (VIDIMA_MAX_BATCH_ROWS). Split it.")
        if width > 1 and cells == header.cells:
            continue  # exports joined end to end repeat their header
        if any(map(str.strip, cells[len(header.cells) :])):
            hint = "Put quotes around a cell that holds the separator."
            table.problems.append(Problem(line, f"{len(cells)} cells under {len(header.cells)} headings. {hint}"))
        elif len(cells) < width:
            hint = "Give an empty cell its separator, and delete a line that is not data."
            table.problems.append(Problem(line, f"only {len(cells)} of {width} cells. {hint}"))
        else:
            table.rows.append(Row(line, {name: cells[position] for name, position in positions.items()}))
    return table
