"""Where a visit stands in its thread's history.

A place is numbers joined by dots. "4" is the root branch's fourth visit; "4.2.1" is the first visit of branch 2 of the
fork or map after it. So a branch's path has an even count of numbers and a place an odd one. The inputs stand at "0".
"""

import hashlib
from functools import lru_cache
from uuid import UUID

ROOT = ""
INPUTS = "0"


@lru_cache(maxsize=4096)
def order(place: str) -> tuple[int, ...]:
    """The key that sorts patches into the order in which they merge."""
    return tuple(map(int, place.split("."))) if place else ()


def extend(prefix: str, number: int) -> str:
    return f"{prefix}.{number}" if prefix else str(number)


def path_of(place: str) -> str:
    return place.rpartition(".")[0]


def parent_path(path: str) -> str:
    return path_of(path_of(path))


def within(place: str, path: str) -> bool:
    """Whether a place or path lies in the branch at `path`, or in one that it split into."""
    return path == ROOT or place == path or place.startswith(path + ".")


def precedes(earlier: str, later: str) -> bool:
    """Whether a visit at `later` sees what was written at `earlier`. Siblings never see each other."""
    theirs, ours = order(earlier), order(later)
    for slot, (their_number, our_number) in enumerate(zip(theirs, ours, strict=False)):
        if their_number != our_number:
            return slot % 2 == 0 and their_number < our_number
    return len(theirs) < len(ours)


def visit_key(thread: UUID, place: str) -> str:
    return hashlib.sha256(f"vidima-key-1:{thread}:{place}".encode()).hexdigest()[:32]
