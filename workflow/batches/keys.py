"""What makes a row, or a whole file, the same as one that was sent before."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from pydantic_core import to_json

from workflow.batches.checking import CheckedFile, Inputs
from workflow.engine.starting import key_digest
from workflow.signing.canonical import sha256


def file_digest(fingerprint: str, checked: CheckedFile, keys: Sequence[str | None]) -> str:
    return sha256(to_json([fingerprint, [row.line for row in checked.rows], sorted(checked.bad_lines), keys]))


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
