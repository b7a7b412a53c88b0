"""From an exception in a flow's code to what the rules need to know of it."""

import traceback

from workflow.calls.errors import ModelRefused, ModelUnavailable
from workflow.calls.secrets import scrub
from workflow.errors import BadReply, Fatal, NotPerformed, OverBudget, StateError, TryLater
from workflow.rules.jobs import Failed, Fault

MAX_ERROR_LENGTH = 20_000
FAULTS = ((OverBudget, Fault.BUDGET), (Fatal, Fault.FATAL), (NotPerformed, Fault.NOT_PERFORMED))
REASONS = (
    (OverBudget, "was over budget"),
    (StateError, "misused the state"),
    (BadReply, "got an unusable reply"),
    (ModelUnavailable, "got no answer from its model"),
    (ModelRefused, "could not use its model"),
)


def failure_from(error: BaseException, *, last_model_call: int | None = None) -> Failed:
    return Failed(
        fault=next((fault for cls, fault in FAULTS if isinstance(error, cls)), Fault.ERROR),
        reason=next((words for cls, words in REASONS if isinstance(error, cls)), f"raised {type(error).__name__}"),
        message=scrub(str(error))[:MAX_ERROR_LENGTH],
        traceback=scrub("".join(traceback.format_exception(error)))[:MAX_ERROR_LENGTH],
        retry_after=error.seconds if isinstance(error, TryLater) else 0,
        bad_call=last_model_call if isinstance(error, BadReply) else None,
        before_effect=isinstance(error, NotPerformed),
    )
