"""Finding passages, citations and policy results in stored values, by their shape."""

from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

CITATIONS = "citations"


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects_in(part)


def policies_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in _objects_in(value) if each.keys() >= {"allowed", "reason", "version", "flags"}]


def sources_in(value: Any) -> set[str]:
    """Those of its passages."""
    return {str(each["source"]) for each in _objects_in(value) if each.keys() >= {"source", "text", "snapshot"}}


def citations_in(value: Any) -> list[str]:
    """What stands under a key called `citations`: sources, or objects that have one."""
    cited = (item for each in _objects_in(value) if isinstance(each.get(CITATIONS), list) for item in each[CITATIONS])
    return list(dict.fromkeys(str(item.get("source") if isinstance(item, dict) else item) for item in cited))


def essentials_of(value: Any) -> Any:
    """Amounts, labels and the like: what a model that words things differently should still get the same."""
    if isinstance(value, dict):
        return {key: kept for key, part in value.items() if (kept := essentials_of(part)) is not None} or None
    is_prose = isinstance(value, str) and len(value.split()) != 1
    return None if is_prose or isinstance(value, list) else value


def mismatches(expected: Any, actual: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Name, expected and actual value of each part that differs. Of an object, the keys that `expected` has count."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected:
            yield from mismatches(expected[key], actual.get(key), f"{name}.{key}" if name else key)
    elif expected != actual and not _same_number(expected, actual):
        yield name, expected, actual


def _same_number(one: Any, other: Any) -> bool:
    """A Decimal is stored as text, and 45 is as good as "45.00"."""
    try:
        return Decimal(str(one)) == Decimal(str(other))
    except InvalidOperation:
        return False
