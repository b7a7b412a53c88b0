"""The outside world of the soak: one file, to which each process appends the requests that it makes.

It takes every request, so it would record a repeat. People and the saboteur also note here what they do.
"""

import json
import mmap
import os
import time
from typing import NamedTuple

BUSY_SECONDS = 0.04  # for which a request occupies its service


class Kind(NamedTuple):
    honours_key: bool = False  # its service acts once for each key
    needs_approval: bool = False
    undoes: str = ""


EFFECTS = {
    "mail": Kind(honours_key=True),
    "pay": Kind(needs_approval=True),
    "post": Kind(needs_approval=True),
    "reserve": Kind(honours_key=True),
    "release": Kind(honours_key=True, undoes="reserve"),
    "book": Kind(),
    "unbook": Kind(undoes="book"),
}


class Allowance(NamedTuple):
    """At most `size` requests of these kinds in any time of `seconds`, for each value of `key`."""

    size: int
    seconds: float
    kinds: tuple[str, ...]
    key: str = ""


ALLOWANCES = {
    "bank": Allowance(4, 0.5, ("pay",)),
    "vendor": Allowance(1, BUSY_SECONDS, ("pay", "book", "unbook"), key="vendor"),
    "provider": Allowance(2, 0.5, ("ask",)),
}


class Entry(NamedTuple):
    at: float
    pid: int
    kind: str  # an effect, `ask` for a model call, `approval` or `pause`
    order: int | None = None
    values: dict = {}
    key: str = ""
    original_key: str | None = None  # of the effect that it undoes
    claimed_at: float = 0  # when its process last committed before it


class Ledger:
    def __init__(self, path):
        self.path = path

    def write(self, kind, **details):
        """One write, and no lock that a paused process could hold."""
        line = json.dumps(Entry(time.time(), os.getpid(), kind, **details)._asdict()) + "\n"
        with self.path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def has(self, key):
        with self.path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                return text.rfind(f'"key": {json.dumps(key)}'.encode()) >= 0

    def entries(self):
        return [Entry(**json.loads(line)) for line in self.path.read_text().splitlines()]
