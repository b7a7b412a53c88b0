"""Canonical JSON and digests for what is hashed or signed: RFC 8785, with times as UTC text."""

import hashlib
import inspect
import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

import rfc8785


def _refuse_float(text: str) -> None:
    raise ValueError(f"{text} is a float, and hashed metadata holds decimal text instead")


_METADATA_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
_FLOAT_REFUSER = json.JSONDecoder(parse_float=_refuse_float)


def canonical(value: Any) -> bytes:
    return rfc8785.dumps(value)


def canonical_metadata(value: Any) -> bytes:
    """A faster `canonical` for event data, which has no floats and only keys that Vidima defines."""
    text = _METADATA_ENCODER.encode(value)
    _FLOAT_REFUSER.raw_decode(text)
    return text.encode()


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
