"""What makes a row, or a whole file, the same as one that was sent before."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from workflow.batches.checking import CheckedFile, Inputs
from workflow.engine.keys import checked_secret
from workflow.running.idempotency import Key, text_digest, value_digest
from workflow.signing.canonical import sha256
from workflow.signing.keys import keyed_hash


class BatchKeys(NamedTuple):
    """Keyed hashes, in each format that a database may hold. The first is the one to store. Empty without a key."""

    file: list[str]
    rows: dict[int, list[str]]  # by line


def batch_keys(fingerprint: str, checked: CheckedFile, key: str | None) -> BatchKeys:
    lines = [row.line for row in checked.rows]
    found = BatchKeys([], {line: [] for line in lines})
    if key is None:
        return found
    secret = checked_secret()
    for format, digest_of in ((2, partial(value_digest, with_classes=False)), (1, _first_format_digest)):
        keys = list(_row_keys(checked.rows, f"row/{format}/{text_digest(key)}", digest_of))
        found.file.append(keyed_hash(secret, sha256(to_json([fingerprint, lines, sorted(checked.bad_lines), keys]))))
        for line, row_key in zip(lines, keys, strict=True):
            found.rows[line].append(Key(row_key, secret).digest)
    return found


def _row_keys(rows: Sequence[Inputs], prefix: str, digest_of: Callable[[dict[str, Any]], str]) -> Iterator[str]:
    """A row is known by its values and not its place, so a file that was sorted or added to repeats none."""
    seen: Counter[str] = Counter()
    for row in rows:
        digest = digest_of(row.values)
        seen[digest] += 1
        yield f"{prefix}/{digest}/{seen[digest]}"


def _first_format_digest(values: dict[str, Any]) -> str:
    """As release 0.1 stored it. It depends on the defaults of nested members, and on the order within a dict."""
    return sha256(to_json([(name, _without_spelling(values[name])) for name in sorted(values)], bytes_mode="hex"))


def _without_spelling(value: object) -> object:
    """A spreadsheet saves 18.40 as 18.4, and a set has no order."""
    if isinstance(value, set | frozenset):
        return sorted(to_json(member).decode() for member in value)
    return value.as_integer_ratio() if isinstance(value, Decimal) else value
