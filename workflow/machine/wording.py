"""The English for stored reasons. No logic depends on `SENTENCES`, so any of them can be reworded."""

from collections.abc import Mapping
from datetime import datetime
from string import Formatter
from typing import Any

from workflow.machine import format1
from workflow.machine.reasons import Code, Reason, code_of, read, with_text

# `{0}` is a reason's first figure, and `{parts}` is all of them. `_Renderer` has the formats that Python lacks.
SENTENCES = {
    Code.TEXT: "{0}",
    Code.QUOTE: "{0:reason}: {1}",
    Code.ALL: "{parts:reasons}",
    # Why a step has its status.
    Code.RAISED: "raised {0}",
    Code.DECLINED: "raised {0}, and asked not to be tried again",
    Code.OVER_BUDGET: "was over budget",
    Code.POSTPONED: "was not performed, and asked to be tried again in {0:g} s",
    Code.POSTPONED_TOO_OFTEN: "was not performed in {0:d} tries",
    Code.AWAITS_LIMIT: "waits for the limit {0}",
    Code.AWAITS_MODEL: "waits for {0}, which is busy or unreachable",
    Code.MISUSED_STATE: "misused the state",
    Code.BAD_REPLY: "got an unusable reply",
    Code.MODEL_UNAVAILABLE: "got no answer from its model",
    Code.MODEL_REFUSED: "could not use its model",
    Code.DISK_FULL: "found the disk full",
    Code.TIMED_OUT: "timed out after {0:g} s",
    Code.LOST_WORKER: "lost its worker",
    Code.LOST_SHARED_PROCESS: "lost the process that it shared, which costs no attempt",
    Code.LEASE_REVOKED: "stopped, because its lease was revoked",
    Code.DID_NOT_RUN: "did not run",
    Code.CHANGED_IN_PLACE: "changed the state in place",
    Code.APPROVED: "approved",
    Code.REJECTED: "rejected",
    Code.CHANGES: "changes were requested",
    Code.EXPIRED: "expired",
    Code.EDITED: "edited",
    Code.DEADLINE: "its deadline was reached",
    Code.VALUE_ARRIVED: "a value arrived",
    Code.THREAD_CANCELLED: "its thread was cancelled",
    Code.THREAD_ENDING: "its thread was ending",
    Code.THREAD_PATCHED: "its thread was patched",
    Code.SIBLING_ENDED: "another branch reached END",
    Code.MOVED: "its thread was moved to version {0:d}",
    Code.PROBE_FOUND: "its probe found the effect",
    Code.HAPPENED: "an admin found that it happened",
    Code.DID_NOT_HAPPEN: "an admin found that it did not happen",
    Code.GIVEN_UP: "an admin gave it up",
    # Why an effect is held.
    Code.HELD_OUT_OF_STEPS: "{0:reason}, and the thread is out of steps",
    Code.HELD_KEY_EXPIRED: "{0:reason}, and its service no longer remembers the key",
    Code.HELD_THREAD_ENDING: "{0:reason}, and its thread is ending",
    Code.HELD_AFTER_GIVING_UP: "was given up before its thread was retried",
    Code.HELD_RESTORED: "may have run after the backup that this database was restored from",
    Code.HELD_FORK: "may repeat what its source or a fork ran (thread {2}, step {1:d}, {0}, key {3})",
    Code.HELD_UNDO: "has not run, because it would undo an effect that thread {0} builds on",
    Code.HELD_DATABASE_BEHIND: (
        "may have run after this copy of the database was made, under another key if its thread was started again"
    ),
    Code.HELD_ALREADY_STARTED: "may have run after this copy of the database was made: a worker {parts:clauses}",
    Code.HELD_REPEATS_THREAD: "may repeat a lost thread with the same start key or inputs, which {parts:clauses}",
    Code.MARK: "started it at {0:time} under the key {1}",
    Code.MORE_MARKS: "{0:,} more times",
    Code.NO_MARK: "has no mark for it",
    # A step's trigger and policy.
    Code.AFTER_ATTEMPT: "attempt {0:d} {1:reason}",
    Code.AFTER_DEFERRAL: "step {0:d} was deferred",
    Code.RUN_AGAIN: "an admin said to run it again",
    Code.THREAD_RETRIED: "the thread was retried",
    Code.ONCE: "never repeated, timeout {0:g} s",
    Code.RETRY: "attempts {0:d}, back-off {1:g} to {2:g} s, timeout {3:g} s",
    Code.RETRY_WITH_KEY: "attempts {0:d}, back-off {1:g} to {2:g} s, timeout {3:g} s, key kept {4:g} s",
    # Why a call was made, and why it has its status.
    Code.NO_PRICE: "{0} has no known price, which a dollar budget needs; give it `price=` or set VIDIMA_MODEL_PRICE",
    Code.OVER_DOLLARS: "{0} may cost ${1}, and the budget has ${2} left",
    Code.OVER_DOLLARS_TODAY: "{0} may cost ${1}, and the flow's budget for today has ${2} left",
    Code.OVER_TOKENS: "{0} may use {1:,} tokens, and the budget has {2:,} left",
    Code.OVER_TOOL_CALLS: "the budget has no tool call left for {0}",
    Code.REPEATS_FAILED: "repeats call {0:d}, which failed",
    Code.REPEATS_LOST: "repeats call {0:d}, which was lost",
    Code.REPEATS_REJECTED: "repeats call {0:d}, which had a reply that its node could not use",
    Code.REPEATS_FOR_ADMIN: "repeats call {0:d}, which an admin said to run again",
    Code.REPLACES_CALL: "replaces call {0:d}",
    Code.REPEATS_POSTPONED: "repeats call {0:d}, whose node was not performed",
    Code.REQUEST_DIFFERS: "its request differs from that of call {0:d}",
    Code.REUSED: "an earlier attempt had the reply",
    Code.CHARGED: "it was made some other way, and its node reported it",
    Code.ATTEMPT_ENDED: "its attempt ended before a reply was recorded",
    Code.NO_USAGE: "its server gave no usable token counts",
    Code.NOT_SENT: "could not be made",
    Code.MODEL_PAUSED: "was not sent, because its model is paused",
    Code.UNREACHABLE: "did not reach its server",
    Code.NO_REPLY: "was sent, and no readable reply came",
    Code.HTTP_STATUS: "was answered with HTTP {0:d}",
    Code.OVER_QUOTA: "it was over a quota that waiting does not restore",
    Code.PROMPT_CUT: "the server cut the prompt: it read {0:,} tokens of at least {1:,}",
    Code.REPLY_UNUSED: "its node could not use the reply",
    Code.REPLY_TOO_LARGE: "the reply was over the limit of {0:,} bytes",
    Code.REPLY_CUT_OFF: "the reply was cut off at the token limit",
    Code.REPLY_FILTERED: "the reply was filtered",
    Code.REPLY_REFUSAL: "the reply was a refusal",
    Code.REPLY_ERROR: "the reply ended in an error",
    Code.REPLY_ASKS_FOR_TOOL: "the reply asked for a tool, and none was offered",
    Code.REPLY_EMPTY: "the reply was empty",
    Code.REPLY_WRONG_SHAPE: "the reply had the wrong shape",
    # Why an edge was taken.
    Code.NODE_FAILED: "{0} {1:reason}",
    Code.NODE_FAILED_AGAIN: "{0} (attempt {2:d} of {3:d}) {1:reason}",
    Code.VISIT_LIMIT: "{0} reached its cap of {1:d} visits",
    Code.LIMIT_KEY_FAILED: "{0} did not run, because the key of its limit {1:reason}",
    Code.GAVE_UP: "{0} gave up on {1}",
    Code.APPROVED_BY: "{parts:people} approved",
    Code.REJECTED_BY: "{0} rejected",
    Code.CHANGES_BY: "{0} requested changes",
    Code.EDITED_BY: "{0} edited the subject",
    Code.PATCHED_BY: "{0} patched the state",
    Code.FORKED_BY: "{0} forked thread {2} from step {1:d}",
    Code.APPROVED_BY_POLICY: (
        "approved by policy, with no person: a review (${0}) costs no less than the expected harm ({1} of ${2})"
    ),
    Code.NOBODY_DECIDED: "nobody decided in time",
    Code.RECHECKED: "an edited subject always goes back for approval",
    Code.TOOL_GIVEN_UP: "An earlier call of {0} was given up on, and may have happened.",
    Code.JOINED: "all {0:d} branches finished",
    Code.NO_ITEMS: "there were no items",
    Code.ITEMS_ENDED: "{0:d} of {1:d} items reached END, so {2} did not run",
    Code.BRANCHES_ENDED: "{0:d} of {1:d} branches reached END, so {2} did not run",
    Code.OTHER_MODELS: "{parts:sentences}",
    Code.OTHER_MODEL: "Asked {0}: {1:reason}.",
    Code.MODEL_BUSY: "{0} was busy or unreachable",
    Code.CHOSEN_EARLIER: "an earlier attempt chose it, to stay within the budget or because of an outage",
    Code.MODEL_ANSWERED: "The model gave its answer.",
    Code.MODEL_ASKED: "The model asked for {0}.",
    Code.MODEL_ASKED_UNCLASSED: "The model asked for a tool that is not classed as safe to run without approval.",
    Code.TOOLS_ANSWERED: "Each of the model's tool calls has its answer.",
    # Why a thread has its status.
    Code.RUNNING: "Running {parts:names}.",
    Code.QUEUED: "Queued for {parts:names}.",
    Code.BACKING_OFF: "{0} {1:reason} on attempt {2:d}, and will be tried again.",
    Code.DEFERRED: "{0} {1:reason}.",
    Code.PAUSED_BEFORE: "The flow is paused; {parts:names} will run once it is resumed.",
    Code.PAUSED: "The flow is paused.",
    Code.RESUMED: "The flow was resumed.",
    Code.NO_DEFINITION: "Needs a worker that has {0} version {1:d} (fingerprint {2}); add its code to VIDIMA_FLOWS.",
    Code.AT_GATE: "Waiting for a decision at {parts:names}.",
    Code.AWAITS_VALUE: "Waiting at {parts:names} for a value.",
    Code.AWAITS_TIME: "Waiting at {parts:names} for its time.",
    Code.UNKNOWN_OUTCOME: "{0} {1:reason}, so it is unknown whether its effect took place.",
    Code.EARLIER_ATTEMPT_UNKNOWN: "{0} was refused, but an earlier attempt may have had its effect.",
    Code.ENDING: "Ending as {0}, once {1:names} has finished. {2:reason}",
    Code.THEN_ENDS: "{0:reason} The thread then ends as {1}. {2:reason}",
    Code.ENDED: "Ended after {0}.",
    Code.ENDED_BECAUSE: "Ended after {0}: {1:reason}",
    Code.CANCELLED: "Cancelled by {0}",
    Code.LED_TO_CANCEL: "Cancelled after {0}.",
    Code.LED_TO_CANCEL_BECAUSE: "Cancelled after {0}: {1:reason}",
    Code.LED_TO_FAIL: "The flow leads from {0} to FAIL.",
    Code.FALLBACK_LED_TO_FAIL: "The flow leads from {0}, the fallback of {1}, to FAIL.",
    Code.ROUTE_FAILED: "The edge from {0} could not be chosen: {1:reason}",
    Code.ROUTE_LOST_WORKERS: "it lost its worker {0:d} times",
    Code.STEP_LIMIT: "The thread reached the limit of {0:,} steps, at {1}.",
    Code.NO_APPROVAL: "{0} did not run: it has no unused approval.",
    Code.GATE_EXPIRED: "Nobody decided at {0} in time.",
    Code.EFFECT_CHANGED_STATE: "{0} had its effect and its patch was committed, but {1}.",
    # Child threads, and undoing.
    Code.AWAITS_CHILD: "Waiting at {parts:names} for the thread that it called.",
    Code.CHILD_FAILED: "called {0}, which failed",
    Code.CHILD_CANCELLED: "called {0}, which was cancelled",
    Code.CHILD_WAS_RETRIED: "A thread that it called was retried.",
    Code.TOO_DEEP: "would nest calls more than {0:d} deep",
    Code.PARENT_GAVE_UP: "The thread that called it has given it up.",
    Code.PARENT_RETRIED: "The thread that called it was retried.",
    Code.UNDOES: "undoes {0}, which ran as step {1:d}",
    Code.UNDOING: "Undoing {0}. The thread then ends as {1}. {2:reason}",
    Code.UNDO_FAILED: "{0:reason}, and an undo is never skipped without a person",
    Code.UNDO_WAITS: "{0} may not have undone {1}, and waits for an admin.",
    # Why someone may not approve, as words that follow "You".
    Code.STARTED_THREAD: "started this thread",
    Code.EDITED_SUBJECT: "edited this subject",
    Code.ALREADY_APPROVED: "have already approved this",
    Code.APPROVED_AT_PARTNER: "approved this at {0}",
    # Why a batch's row was skipped, or why the batch cannot go on.
    Code.INVALID_INPUTS: "Its {parts:names} is not valid.",
    Code.ROW_HIDDEN: "The row is hidden.",
    Code.ROW_TOTAL: "The row is a total.",
    Code.NOT_A_ROW: "The line could not be read as a row.",
    Code.ALREADY_STARTED: "Already started from line {0:d} of batch {1}.",
    Code.SWEEPER_LACKS_CODE: "The sweeper lacks the code of {0} version {1:d}. Add it to VIDIMA_FLOWS.",
}

# What a flow's code reads, in `ctx.failure` or an exception. Never reword these: a node may put them in its state or
# in a prompt, and a recorded thread would then replay differently.
_FOR_NODES = {Code(code): words for code, words in format1.SENTENCES.items()} | {
    Code.TEXT: "{0}",
    Code.QUOTE: "{0:reason}: {1}",
    Code.ALL: "{parts:reasons}",
    Code.DECLINED: "raised {0}, and asked not to be tried again",
    Code.DISK_FULL: "found the disk full",
    Code.LOST_SHARED_PROCESS: "lost its worker",
    Code.CHILD_FAILED: "called {0}, which failed",
    Code.CHILD_CANCELLED: "called {0}, which was cancelled",
    Code.TOO_DEEP: "would nest calls more than {0:d} deep",
    Code.PROMPT_CUT: "the server cut the prompt: it read {0:,} tokens of at least {1:,}",
    Code.POSTPONED: "was not performed, and asked to be tried again in {0:g} s",
    Code.POSTPONED_TOO_OFTEN: "was not performed in {0:d} tries",
    Code.LIMIT_KEY_FAILED: "{0} did not run, because the key of its limit {1:reason}",
    Code.NODE_FAILED: "{0} {1:reason}",
    Code.NODE_FAILED_AGAIN: "{0} (attempt {2:d} of {3:d}) {1:reason}",
    Code.VISIT_LIMIT: "{0} reached its cap of {1:d} visits",
    Code.GAVE_UP: "{0} gave up on {1}",
}
_FOR_NODES_OR_PEOPLE = SENTENCES | _FOR_NODES  # so that a code with no frozen words is not given as JSON


def sentence(stored: str, text: str = "") -> str:
    """A stored reason in English, with the text that a person or a flow's code gave for it."""
    if stored and text and code_of(stored) == Code.OTHER_MODELS:
        return f"{text} {sentence(stored)}"  # a route's own reason comes before the notes on its models
    return _Renderer(SENTENCES).stored(with_text(stored, text))


def for_node(stored: str, text: str = "") -> str:
    """Like `sentence`, in words that stay the same from one release to the next."""
    return _Renderer(_FOR_NODES_OR_PEOPLE).stored(with_text(stored, text))


class _Renderer(Formatter):
    def __init__(self, sentences: Mapping[Code, str]) -> None:
        self.sentences = sentences

    def stored(self, stored: str) -> str:
        try:
            return self.reason(read(stored)) if stored else ""
        except (AttributeError, LookupError, TypeError, ValueError):
            return stored  # a page must still open where a reason is damaged

    def reason(self, reason: Reason) -> str:
        code, *figures = reason
        return self.format(self.sentences[Code(code)], *figures, parts=figures)

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "reason":
                return self.reason(value)
            case "reasons":
                return "; ".join(map(self.reason, value))
            case "clauses":
                return ", and ".join(map(self.reason, value))
            case "sentences":
                return " ".join(map(self.reason, value))
            case "names":
                return ", ".join(value)
            case "people":
                return " and ".join(value)
            case "time":
                return f"{datetime.fromisoformat(value):%Y-%m-%d %H:%M:%S} UTC"
        return format(value, format_spec)
