"""Comparing rows with what the events say that they should hold."""

from collections.abc import Iterable, Mapping

from audit.integrity.tables import Row
from workflow.errors import Unverified


def agree_all(noun: str, rows: Iterable[Row], by_seq: Mapping[int, Row]) -> None:
    expected = dict(by_seq)
    for row in rows:
        if row["seq"] not in expected:
            raise Unverified(f"{noun} {row['seq']} has a row, but no such event")
        agree(f"{noun} {row['seq']}", row, expected.pop(row["seq"]))
    if expected:
        raise Unverified(f"the row for {noun} {min(expected)} is missing")


def agree(name: str, row: Row, expected: Row) -> None:
    """The message holds no value, which could be content."""
    for column, value in expected.items():
        if row.get(column) != value:
            raise Unverified(f"{name} differs from the events in `{column}`")
