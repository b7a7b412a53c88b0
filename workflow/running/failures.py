"""From an exception in a flow's code to what the rules need to know of it."""

import traceback
from dataclasses import replace

from workflow.calls.errors import ModelRefused, ModelUnavailable
from workflow.calls.secrets import scrub
from workflow.disk import is_disk_full
from workflow.errors import (
    BadReply,
    Fatal,
    Interruption,
    NotPerformed,
    OverBudget,
    StateError,
    TakenAway,
    TimedOut,
    TryLater,
)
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
# Of several tasks' failures, the one that decides what follows comes first.
PRECEDENCE = (Fault.FATAL, Fault.BUDGET, Fault.ERROR, Fault.NOT_PERFORMED)


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, at any depth. Any other exception stands for itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


def holds(error: BaseException, cls: type[BaseException]) -> bool:
    return any(isinstance(leaf, cls) for leaf in leaves(error))


def stops_the_worker(error: BaseException) -> bool:
    """Ctrl+C, the end of a simulation, and `pytest.fail` or `pytest.skip`, which are known by their `pytrace`."""
    return any(
        (isinstance(leaf, KeyboardInterrupt | Interruption) and not isinstance(leaf, TimedOut | TakenAway))
        or hasattr(leaf, "pytrace")
        for leaf in leaves(error)
    )


def is_failure(error: BaseException) -> bool:
    """Whether a flow's code failed, and was not stopped from outside. `CancelledError` is a failure."""
    return not (stops_the_worker(error) or holds(error, Interruption))


def failure_from(error: BaseException, *, last_model_call: int | None = None, used_a_tool: bool = False) -> Failed:
    """`used_a_tool` says that some tool ran in the attempt and did not raise `NotPerformed`."""
    failures = [_failure(leaf) for leaf in leaves(error)]
    # A task that raises NotPerformed speaks for itself, and another task of its group may have acted.
    beside_a_tool = used_a_tool and isinstance(error, BaseExceptionGroup)
    before_effect = all(each.before_effect for each in failures) and not beside_a_tool
    worst = min(failures, key=lambda each: PRECEDENCE.index(each.fault))
    return replace(
        worst,
        fault=Fault.ERROR if worst.fault == Fault.NOT_PERFORMED and not before_effect else worst.fault,
        traceback=_traceback(error),
        retry_after=max(each.retry_after for each in failures),
        bad_call=last_model_call if holds(error, BadReply) else None,
        before_effect=before_effect,
    )


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    # Python heads a group's traceback in another way, and `Failed.message_in` looks for this line.
    heading = "Traceback (most recent call last):\n" if isinstance(error, BaseExceptionGroup) else ""
    return scrub(heading + text)[:MAX_ERROR_LENGTH]


def _failure(error: BaseException) -> Failed:
    otherwise = "found the disk full" if is_disk_full(error) else f"raised {type(error).__name__}"
    return Failed(
        fault=next((fault for cls, fault in FAULTS if isinstance(error, cls)), Fault.ERROR),
        reason=next((words for cls, words in REASONS if isinstance(error, cls)), otherwise),
        message=scrub(str(error))[:MAX_ERROR_LENGTH],
        retry_after=error.seconds if isinstance(error, TryLater) else 0,
        before_effect=isinstance(error, NotPerformed),
    )
