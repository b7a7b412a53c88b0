"""Which blobs an event commits to: digests under `ref`, or a key that ends in `_ref` or `_refs`."""

import re
from collections.abc import Iterator
from typing import Any

_DIGEST = re.compile("[0-9a-f]{64}")
_CHOSEN_BY_USERS = "settings"


def references(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The key and digest of each, at any depth."""
    if isinstance(value, dict):
        for name, part in value.items():
            if name != _CHOSEN_BY_USERS and (isinstance(part, dict | list) or _names_blobs(name)):
                yield from references(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from references(part, key)
    elif isinstance(value, str) and _names_blobs(key) and _DIGEST.fullmatch(value):
        yield key, value


def _names_blobs(key: str) -> bool:
    return key == "ref" or key.endswith(("_ref", "_refs"))
