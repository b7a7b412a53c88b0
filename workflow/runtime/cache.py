"""A bounded cache of parsed state. Its keys hold digests of content, so an entry is never out of date."""

import threading
from collections.abc import Hashable
from typing import Any, Protocol

from cachetools import TTLCache

MAX_BYTES = 32 * 1024 * 1024  # measured as stored JSON
MIN_ENTRY_BYTES = 1024
MAX_AGE_SECONDS = 300  # so that a worker does not keep content for long after it is erased


class Entry(Protocol):
    @property
    def size(self) -> int: ...


class StateCache:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: TTLCache[Hashable, Entry] = TTLCache(max_bytes, MAX_AGE_SECONDS, getsizeof=_size_of)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, entry: Entry) -> None:
        with self._lock:
            if _size_of(entry) <= self._entries.maxsize:
                self._entries[key] = entry

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def _size_of(entry: Entry) -> int:
    return max(entry.size, MIN_ENTRY_BYTES)
