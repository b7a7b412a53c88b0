"""Canonical JSON and digests for what is hashed or signed: RFC 8785, with times as UTC text."""

import hashlib
import inspect
import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

import msgspec
import rfc8785


def _refuse_float(text: str) -> None:
    raise ValueError(f"{text} is a float, and hashed metadata holds decimal text instead")


def _plain_text(value: object) -> str:
    """msgspec refuses a subclass of `str`, such as Django's `SafeString`."""
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as metadata")


_METADATA_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
_SORTING_ENCODER = msgspec.json.Encoder(enc_hook=_plain_text, order="sorted")
_FLOAT_REFUSER = msgspec.json.Decoder(float_hook=_refuse_float)

compact = msgspec.json.Encoder(enc_hook=_plain_text).encode
"""The engine's own records as JSON, with their keys in the order given."""


def canonical(value: Any) -> bytes:
    return rfc8785.dumps(value)


def canonical_metadata(value: Any) -> bytes:
    """A faster `canonical` for event data, which has no floats and only keys that Vidima defines."""
    return _without_floats(_METADATA_ENCODER.encode(value).encode())


def canonical_record(value: Any) -> bytes:
    """`canonical_metadata` of what `compact` stores for the value. Not for verifying: it spells NaN as null."""
    return _without_floats(_SORTING_ENCODER.encode(value))


def _without_floats(text: bytes) -> bytes:
    _FLOAT_REFUSER.decode(text)
    return text


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(value: Any) -> str:
    return sha256(canonical(value))


@cache
def source_digest(function: Callable[..., Any]) -> str:
    """Empty where Python keeps no source, as for code typed at a prompt."""
    try:
        return sha256(inspect.getsource(function).encode())[:32]
    except (OSError, TypeError):
        return ""


def timestamp(moment: datetime) -> str:
    return _utc_text(moment.astimezone(UTC))


@lru_cache(maxsize=256)  # the events of a commit share their time
def _utc_text(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
