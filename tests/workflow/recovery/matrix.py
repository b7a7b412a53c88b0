"""What must follow when the worker of a node of each class is killed, once, at each moment of its first attempt.

The node makes one outside call (a pure node and a gate make none), and nodes without effects follow it.
"""

from typing import NamedTuple

BEFORE_CLAIM = "before_claim"  # the claim is written, and not committed
AFTER_CLAIM = "after_claim"  # before any of the node's code
AFTER_CALL = "after_call"  # the outside has acted, and its reply is not recorded; with no call, after the code
BEFORE_RESULT = "before_result"  # the result is written, and not committed
AFTER_RESULT = "after_result"  # before the message that wakes whatever is next
MOMENTS = (BEFORE_CLAIM, AFTER_CLAIM, AFTER_CALL, BEFORE_RESULT, AFTER_RESULT)

COMPLETED, REVIEW, RECONCILIATION = "completed", "waiting_for_human_review", "waiting_for_reconciliation"


class Expected(NamedTuple):
    status: str  # of the thread, once nothing runs
    attempts: tuple[str, ...]  # the status of each of the node's step records
    calls: int  # how many reached the outside; those of an idempotent node all have one key


MATRIX = {
    ("pure", BEFORE_CLAIM): Expected(COMPLETED, ("completed",), 0),
    ("pure", AFTER_CLAIM): Expected(COMPLETED, ("crashed", "completed"), 0),
    ("pure", AFTER_CALL): Expected(COMPLETED, ("crashed", "completed"), 0),
    ("pure", BEFORE_RESULT): Expected(COMPLETED, ("crashed", "completed"), 0),
    ("pure", AFTER_RESULT): Expected(COMPLETED, ("completed",), 0),
    ("recorded", BEFORE_CLAIM): Expected(COMPLETED, ("completed",), 1),
    ("recorded", AFTER_CLAIM): Expected(COMPLETED, ("crashed", "completed"), 1),
    ("recorded", AFTER_CALL): Expected(COMPLETED, ("crashed", "completed"), 2),
    ("recorded", BEFORE_RESULT): Expected(COMPLETED, ("crashed", "completed"), 1),
    ("recorded", AFTER_RESULT): Expected(COMPLETED, ("completed",), 1),
    ("idempotent", BEFORE_CLAIM): Expected(COMPLETED, ("completed",), 1),
    ("idempotent", AFTER_CLAIM): Expected(COMPLETED, ("crashed", "completed"), 1),
    ("idempotent", AFTER_CALL): Expected(COMPLETED, ("crashed", "completed"), 2),
    ("idempotent", BEFORE_RESULT): Expected(COMPLETED, ("crashed", "completed"), 1),
    ("idempotent", AFTER_RESULT): Expected(COMPLETED, ("completed",), 1),
    ("non_idempotent", BEFORE_CLAIM): Expected(COMPLETED, ("completed",), 1),
    ("non_idempotent", AFTER_CLAIM): Expected(RECONCILIATION, ("unknown",), 0),
    ("non_idempotent", AFTER_CALL): Expected(RECONCILIATION, ("unknown",), 1),
    ("non_idempotent", BEFORE_RESULT): Expected(RECONCILIATION, ("unknown",), 1),
    ("non_idempotent", AFTER_RESULT): Expected(COMPLETED, ("completed",), 1),
    # A non-idempotent node with a probe, which settles what it finds and nothing else.
    ("probed", BEFORE_CLAIM): Expected(COMPLETED, ("completed",), 1),
    ("probed", AFTER_CLAIM): Expected(RECONCILIATION, ("unknown",), 0),
    ("probed", AFTER_CALL): Expected(COMPLETED, ("completed",), 1),
    ("probed", BEFORE_RESULT): Expected(COMPLETED, ("completed",), 1),
    ("probed", AFTER_RESULT): Expected(COMPLETED, ("completed",), 1),
    # Exactly one request is open in each case.
    ("gate", BEFORE_CLAIM): Expected(REVIEW, ("waiting",), 0),
    ("gate", AFTER_CLAIM): Expected(REVIEW, ("crashed", "waiting"), 0),
    ("gate", AFTER_CALL): Expected(REVIEW, ("crashed", "waiting"), 0),
    ("gate", BEFORE_RESULT): Expected(REVIEW, ("crashed", "waiting"), 0),
    ("gate", AFTER_RESULT): Expected(REVIEW, ("waiting",), 0),
}
