"""Reasons, comments and other text for a page, which must still open when its thread's content is damaged."""

from collections.abc import Collection

from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Thread


def remarks(thread: Thread, refs: Collection[str | None]) -> dict[str | None, str]:
    """The text of each blob, or in its place what is wrong."""
    lacking = "[erased]" if thread.erased_at else "[missing from the record]"
    try:
        found = content.read_many(thread.id, refs)
    except Unverified as fault:
        found, lacking = {}, f"[not shown: {fault}]"
    return {ref: found[ref].decode() if ref in found else lacking for ref in refs if ref}
