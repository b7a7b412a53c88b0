"""Starts a thread for each checked row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from django.db import transaction
from pydantic_core import to_json

from workflow.batches.checking import Inputs
from workflow.definition.flow import Flow
from workflow.engine.starting import key_digest, start_thread
from workflow.rules.actors import Actor
from workflow.signing.canonical import sha256

ROWS_A_COMMIT = 25  # few enough that SQLite's one write lock soon passes to the workers


def start_rows(flow: Flow[Any], rows: Sequence[Inputs], *, by: Actor, key: str | None = None) -> Iterator[str]:
    """Yields each thread's id, in row order, once it is committed."""
    keys = row_keys(rows, key) if key is not None else [None] * len(rows)
    for first in range(0, len(rows), ROWS_A_COMMIT):
        part = slice(first, first + ROWS_A_COMMIT)
        with transaction.atomic():
            started = [
                start_thread(flow, row.values, by=by, key=row_key, bulk=True)
                for row, row_key in zip(rows[part], keys[part], strict=True)
            ]
        yield from (str(thread.id) for thread in started)


def row_keys(rows: Sequence[Inputs], key: str) -> Sequence[str | None]:
    """A row is known by its values and not its place, so a file that was sorted or added to repeats none."""
    seen: Counter[str] = Counter()
    keys = []
    for row in rows:
        values = [(name, _without_spelling(row.values[name])) for name in sorted(row.values)]
        digest = sha256(to_json(values, bytes_mode="hex"))
        seen[digest] += 1
        keys.append(f"row/1/{key_digest(key)}/{digest}/{seen[digest]}")
    return keys


def _without_spelling(value: object) -> object:
    """A spreadsheet saves 18.40 as 18.4, and a set has no order."""
    if isinstance(value, set | frozenset):
        return sorted(to_json(member).decode() for member in value)
    return value.as_integer_ratio() if isinstance(value, Decimal) else value
