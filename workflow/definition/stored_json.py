"""Reads stored JSON without its declared type.

A value is stored as pydantic would write it. Where that loses something, such as a time's zone, which member of a
union it is, or which members of a model were set, a tag wraps it: `{"$vidima": KIND, "value": JSON, ...}`.
"""

import json
import re
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

Json = Any

TAG = "$vidima"
FILE, HTTP_URL = "file", "http_url"

_FILE_MEMBERS = {"media_type": str, "name": str, "size": int, "sha256": str, "max_tokens": int}
_SHA256 = re.compile(r"[0-9a-f]{64}")


class FileMembers(dict[str, Any]):
    """A file, in what `labelled` and `drawable` return."""


class Link(str):
    """A value of the type `HttpUrl`, in what `labelled` and `drawable` return."""


def tagged(kind: str, value: Json, **details: Json) -> Json:
    return {TAG: kind, "value": value, **{name: detail for name, detail in details.items() if detail}}


def tag_of(stored: Json) -> str | None:
    return stored.get(TAG) if isinstance(stored, dict) and "value" in stored else None


def file_in(stored: Json) -> FileMembers | None:
    """The members of a reference to a file. None for any other value."""
    members = stored["value"] if tag_of(stored) == FILE else None
    if not (isinstance(members, dict) and members.keys() >= {"media_type", "size", "sha256"}):
        return None
    is_typed = all(type(value) is _FILE_MEMBERS.get(name) for name, value in members.items())
    return FileMembers(members) if is_typed and _SHA256.fullmatch(members["sha256"]) else None


def with_unset(members: Json, unset: list[str]) -> Json:
    """A model's stored members, tagged with the keys of those that were never set and so hold their defaults."""
    return tagged("defaults", members, unset=unset) if unset else members


def split_unset(stored: Json) -> tuple[Json, list[str]]:
    """The inverse of `with_unset`."""
    return (stored["value"], stored["unset"]) if tag_of(stored) == "defaults" else (stored, [])


def plain(stored: Json) -> Json:
    """A stored value without its tags, as other programs are given it."""
    if tag_of(stored):
        return plain(stored["value"])
    if isinstance(stored, dict):
        return {key: plain(member) for key, member in stored.items()}
    return [plain(item) for item in stored] if isinstance(stored, list) else stored


def drawable(stored: Json) -> Json:
    """Equal to `plain(stored)`, but a page can still tell its files and links."""
    if kind := tag_of(stored):
        return labelled(stored) if kind in (FILE, HTTP_URL) else drawable(stored["value"])
    if isinstance(stored, dict):
        return {key: drawable(member) for key, member in stored.items()}
    return [drawable(item) for item in stored] if isinstance(stored, list) else stored


def labelled(stored: Json) -> Json:
    """As `plain`, but a time keeps its zone and an object its class: a reviewer approves these too."""
    if kind := tag_of(stored):
        if kind == HTTP_URL and isinstance(stored["value"], str):
            return Link(stored["value"])
        value = file_in(stored) or labelled(stored["value"])
        if "zone" in stored:
            return f"{value} ({stored['zone']})"
        return {"(type)": stored["name"], **value} if "name" in stored and isinstance(value, dict) else value
    if isinstance(stored, dict) and not isinstance(stored, FileMembers):
        return {key: labelled(member) for key, member in stored.items()}
    return [labelled(item) for item in stored] if isinstance(stored, list) else stored


def read_json(text: str | bytes) -> Json:
    """Parse external JSON. A number with more digits than a float holds becomes a Decimal. Raises `ValueError`."""
    from_json(text, allow_inf_nan=False)  # unlike json.loads, this bounds nesting and refuses half a surrogate pair
    return json.loads(text, parse_float=_number)


def json_or_none(text: str | bytes) -> Json:
    """As `read_json`, for text that need not be JSON."""
    try:
        return read_json(text)
    except ValueError:
        return None


def _number(text: str) -> float | Decimal:
    try:
        rounded, exact = float(text), Decimal(text)
    except ArithmeticError:
        raise ValueError("a number's exponent is too large") from None
    return rounded if Decimal(repr(rounded)) == exact else exact


def without_unset(stored: Json) -> Json:
    """Without the members that hold their defaults, which may be a time or a random id."""
    stored, unset = split_unset(stored)
    if isinstance(stored, dict):
        return {key: without_unset(member) for key, member in stored.items() if key not in unset}
    return list(map(without_unset, stored)) if isinstance(stored, list) else stored
