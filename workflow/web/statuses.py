"""The word, shape and colour of each status, so that none is told by colour alone."""

from typing import NamedTuple

from workflow.web.formats import label


class Look(NamedTuple):
    word: str
    icon: str
    tone: str


_LOOKS = {
    "running": Look("Running", "running", "info"),
    "waiting_for_human_review": Look("Needs review", "person", "warn"),
    "waiting_for_reconciliation": Look("Needs reconciling", "alert", "alarm"),
    "waiting_for_event": Look("Waiting", "clock", "plain"),
    "completed": Look("Completed", "done", "good"),
    "failed": Look("Failed", "failed", "bad"),
    "cancelled": Look("Cancelled", "stopped", "plain"),
    # Batches and their rows.
    "finished": Look("Finished", "done", "good"),
    "cancelling": Look("Cancelling", "running", "plain"),
    "interrupted": Look("Interrupted", "alert", "warn"),
    "not_started": Look("Not started", "clock", "plain"),
    "skipped": Look("Skipped", "alert", "warn"),
    "already_started": Look("Already started", "again", "plain"),
    "paused": Look("Paused", "stopped", "warn"),
    # Steps and calls.
    "waiting": Look("Waiting", "clock", "warn"),
    "crashed": Look("Crashed", "failed", "bad"),
    "timed_out": Look("Timed out", "clock", "bad"),
    "lost": Look("Lost", "alert", "alarm"),
    "reused": Look("Reused", "again", "plain"),
    "unknown": Look("Outcome unknown", "alert", "alarm"),
    # Requests and decisions.
    "open": Look("Needs review", "person", "warn"),
    "approved": Look("Approved", "done", "good"),
    "changes": Look("Changes requested", "again", "info"),
    "rejected": Look("Rejected", "failed", "bad"),
    "edited": Look("Edited", "again", "info"),
    "expired": Look("Expired", "clock", "plain"),
    "withdrawn": Look("Withdrawn", "stopped", "plain"),
}


def look_of_thread(status: str, outcome: str | None) -> Look:
    """A thread that ran to its end without approval must not look like one that did its work."""
    return look_of(outcome if status == "completed" and outcome in ("rejected", "expired") else status)


def look_of(status: str) -> Look:
    return _LOOKS.get(status) or Look(label(status), "stopped", "plain")
