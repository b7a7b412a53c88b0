"""Reasons, comments and other text for a page, which must still open when its thread's content is damaged."""

from collections.abc import Collection

from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Thread


def remarks(thread: Thread, refs: Collection[str | None]) -> dict[str | None, str]:
    """The text of each blob, or in its place what is wrong."""
    wanted = set(filter(None, refs))
    try:
        found = content.read_many(thread.id, wanted)
    except Unverified as fault:
        if len(wanted) == 1:
            return {wanted.pop(): f"[not shown: {fault}]"}
        return {ref: remarks(thread, [ref])[ref] for ref in wanted}  # one bad blob must not hide the sound ones
    lacking = "[erased]" if thread.erased_at else "[missing from the record]"
    return {ref: found[ref].decode() if ref in found else lacking for ref in wanted}
