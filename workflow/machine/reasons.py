"""Reasons, as the engine stores them: a code and its figures in a JSON array, such as `["timed_out",30]`.

A figure is a number, a name or another reason. Codes and the order of their figures are part of the stored format.
`wording.py` turns a reason into a sentence.
"""

from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from workflow.machine import format1

Reason = list[Any]  # the code's value, then its figures


class Code(Enum):
    """Call a member with its figures to get the stored form. `wording.SENTENCES` shows the figures of each."""

    def __call__(self, *figures: object) -> str:
        return to_json([self._value_, *figures]).decode()

    TEXT = "text"  # words that have no code
    QUOTE = "quote"  # a reason, and the text that a person or a flow's code gave with it
    ALL = "all"

    # Why a step has its status.
    RAISED = "raised"
    DECLINED = "declined"
    OVER_BUDGET = "over_budget"
    POSTPONED = "postponed"
    POSTPONED_TOO_OFTEN = "postponed_too_often"
    AWAITS_LIMIT = "awaits_limit"
    AWAITS_MODEL = "awaits_model"
    MISUSED_STATE = "misused_state"
    BAD_REPLY = "bad_reply"
    MODEL_UNAVAILABLE = "model_unavailable"
    MODEL_REFUSED = "model_refused"
    DISK_FULL = "disk_full"
    TIMED_OUT = "timed_out"
    LOST_WORKER = "lost_worker"
    LOST_SHARED_PROCESS = "lost_shared_process"
    LEASE_REVOKED = "lease_revoked"
    DID_NOT_RUN = "did_not_run"
    CHANGED_IN_PLACE = "changed_in_place"
    APPROVED = "approved"
    REJECTED = "rejected"
    CHANGES = "changes"
    EXPIRED = "expired"
    EDITED = "edited"
    DEADLINE = "deadline"
    VALUE_ARRIVED = "value_arrived"
    THREAD_CANCELLED = "thread_cancelled"
    THREAD_ENDING = "thread_ending"
    THREAD_PATCHED = "thread_patched"
    SIBLING_ENDED = "sibling_ended"
    MOVED = "moved"
    PROBE_FOUND = "probe_found"
    HAPPENED = "happened"
    DID_NOT_HAPPEN = "did_not_happen"
    GIVEN_UP = "given_up"

    # Why an effect is held.
    HELD_OUT_OF_STEPS = "held_out_of_steps"
    HELD_KEY_EXPIRED = "held_key_expired"
    HELD_THREAD_ENDING = "held_thread_ending"
    HELD_AFTER_GIVING_UP = "held_after_giving_up"
    HELD_RESTORED = "held_restored"
    HELD_FORK = "held_fork"
    HELD_UNDO = "held_undo"
    HELD_DATABASE_BEHIND = "held_database_behind"
    HELD_ALREADY_STARTED = "held_already_started"
    HELD_REPEATS_THREAD = "held_repeats_thread"
    MARK = "mark"
    MORE_MARKS = "more_marks"
    NO_MARK = "no_mark"

    # A step's trigger and policy.
    AFTER_ATTEMPT = "after_attempt"
    AFTER_DEFERRAL = "after_deferral"
    RUN_AGAIN = "run_again"
    THREAD_RETRIED = "thread_retried"
    ONCE = "once"
    RETRY = "retry"
    RETRY_WITH_KEY = "retry_with_key"

    # Why a call was made, and why it has its status.
    NO_PRICE = "no_price"
    OVER_DOLLARS = "over_dollars"
    OVER_DOLLARS_TODAY = "over_dollars_today"
    OVER_TOKENS = "over_tokens"
    OVER_TOOL_CALLS = "over_tool_calls"
    REPEATS_FAILED = "repeats_failed"
    REPEATS_LOST = "repeats_lost"
    REPEATS_REJECTED = "repeats_rejected"
    REPEATS_FOR_ADMIN = "repeats_for_admin"
    REPLACES_CALL = "replaces_call"
    REPEATS_POSTPONED = "repeats_postponed"
    REQUEST_DIFFERS = "request_differs"
    REUSED = "reused"
    CHARGED = "charged"
    ATTEMPT_ENDED = "attempt_ended"
    NO_USAGE = "no_usage"
    NOT_SENT = "not_sent"
    MODEL_PAUSED = "model_paused"
    UNREACHABLE = "unreachable"
    NO_REPLY = "no_reply"
    HTTP_STATUS = "http_status"
    OVER_QUOTA = "over_quota"
    PROMPT_CUT = "prompt_cut"
    REPLY_UNUSED = "reply_unused"
    REPLY_TOO_LARGE = "reply_too_large"
    REPLY_CUT_OFF = "reply_cut_off"
    REPLY_FILTERED = "reply_filtered"
    REPLY_REFUSAL = "reply_refusal"
    REPLY_ERROR = "reply_error"
    REPLY_ASKS_FOR_TOOL = "reply_asks_for_tool"
    REPLY_EMPTY = "reply_empty"
    REPLY_WRONG_SHAPE = "reply_wrong_shape"

    # Why an edge was taken.
    NODE_FAILED = "node_failed"
    NODE_FAILED_AGAIN = "node_failed_again"
    VISIT_LIMIT = "visit_limit"
    LIMIT_KEY_FAILED = "limit_key_failed"
    GAVE_UP = "gave_up"
    APPROVED_BY = "approved_by"
    REJECTED_BY = "rejected_by"
    CHANGES_BY = "changes_by"
    EDITED_BY = "edited_by"
    PATCHED_BY = "patched_by"
    FORKED_BY = "forked_by"
    APPROVED_BY_POLICY = "approved_by_policy"
    NOBODY_DECIDED = "nobody_decided"
    RECHECKED = "rechecked"
    TOOL_GIVEN_UP = "tool_given_up"
    JOINED = "joined"
    NO_ITEMS = "no_items"
    ITEMS_ENDED = "items_ended"
    BRANCHES_ENDED = "branches_ended"
    OTHER_MODELS = "other_models"
    OTHER_MODEL = "other_model"
    MODEL_BUSY = "model_busy"
    CHOSEN_EARLIER = "chosen_earlier"
    MODEL_ANSWERED = "model_answered"
    MODEL_ASKED = "model_asked"
    MODEL_ASKED_UNCLASSED = "model_asked_unclassed"
    TOOLS_ANSWERED = "tools_answered"

    # Why a thread has its status.
    RUNNING = "running"
    QUEUED = "queued"
    BACKING_OFF = "backing_off"
    DEFERRED = "deferred"
    PAUSED_BEFORE = "paused_before"
    PAUSED = "paused"
    RESUMED = "resumed"
    NO_DEFINITION = "no_definition"
    AT_GATE = "at_gate"
    AWAITS_VALUE = "awaits_value"
    AWAITS_TIME = "awaits_time"
    UNKNOWN_OUTCOME = "unknown_outcome"
    EARLIER_ATTEMPT_UNKNOWN = "earlier_attempt_unknown"
    ENDING = "ending"
    THEN_ENDS = "then_ends"
    ENDED = "ended"
    ENDED_BECAUSE = "ended_because"
    CANCELLED = "cancelled"
    LED_TO_CANCEL = "led_to_cancel"
    LED_TO_CANCEL_BECAUSE = "led_to_cancel_because"
    LED_TO_FAIL = "led_to_fail"
    FALLBACK_LED_TO_FAIL = "fallback_led_to_fail"
    ROUTE_FAILED = "route_failed"
    ROUTE_LOST_WORKERS = "route_lost_workers"
    STEP_LIMIT = "step_limit"
    NO_APPROVAL = "no_approval"
    GATE_EXPIRED = "gate_expired"
    EFFECT_CHANGED_STATE = "effect_changed_state"

    # Child threads, and undoing.
    AWAITS_CHILD = "awaits_child"
    CHILD_FAILED = "child_failed"
    CHILD_CANCELLED = "child_cancelled"
    CHILD_WAS_RETRIED = "child_was_retried"
    TOO_DEEP = "too_deep"
    PARENT_GAVE_UP = "parent_gave_up"
    PARENT_RETRIED = "parent_retried"
    UNDOES = "undoes"
    UNDOING = "undoing"
    UNDO_FAILED = "undo_failed"
    UNDO_WAITS = "undo_waits"

    # Why someone may not approve.
    STARTED_THREAD = "started_thread"
    EDITED_SUBJECT = "edited_subject"
    ALREADY_APPROVED = "already_approved"
    APPROVED_AT_PARTNER = "approved_at_partner"

    # Why a batch's row was skipped, or why the batch cannot go on.
    INVALID_INPUTS = "invalid_inputs"
    ROW_HIDDEN = "row_hidden"
    ROW_TOTAL = "row_total"
    NOT_A_ROW = "not_a_row"
    ALREADY_STARTED = "already_started"
    SWEEPER_LACKS_CODE = "sweeper_lacks_code"


_CODES = {code.value: code for code in Code}


class Explanation(NamedTuple):
    """A stored reason, which is metadata, and the text that goes with it, which is content. Either may be empty."""

    reason: str = ""
    text: str = ""


@lru_cache(maxsize=1024)
def with_numbers(code: Code, *numbers: float) -> str:
    """Stores 30.0 as 30. It is cached, because every step stores its policy."""
    return code(*(int(number) if number % 1 == 0 else number for number in numbers))


def read(stored: str) -> Reason:
    """A stored reason of either format. Pass the result as a figure, to put one reason inside another."""
    if stored.startswith('["'):
        with suppress(ValueError):  # format 1 stored a flow's own text, which may begin in the same way
            reason: Reason = from_json(stored)
            if reason[0] in _CODES:
                return reason
    return format1.read(stored) if stored else [Code.TEXT.value, ""]


def code_of(stored: str) -> Code:
    return _CODES[read(stored)[0]]


def parts_of(stored: str) -> list[Reason]:
    """The reasons that `joined` put together."""
    reason = read(stored)
    return reason[1:] if reason[0] == Code.ALL.value else [reason] if stored else []


def joined(*stored: str) -> str:
    given = list(filter(None, stored))
    return Code.ALL(*(part for each in given for part in parts_of(each))) if len(given) > 1 else "".join(given)


def with_text(reason: str, text: str) -> str:
    """One reason that includes the text. It is content, so it must not go into an event."""
    if not text:
        return reason
    return Code.QUOTE(read(reason), text) if reason else Code.TEXT(text)
