class Refused(Exception):
    """What was asked for was not done. The message is fit to show to whoever asked."""


class InvalidInput(Refused):
    """Values that do not fit a flow's fields. `problems` holds a message for each field at fault."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {problem}" for name, problem in problems.items()))
        self.problems = problems


class KeyRetired(Refused):
    """A statement was signed with a key that has been rotated, so it was not stored."""


class FlowError(Exception):
    """A flow cannot be loaded as it is written."""


class Fatal(Exception):
    """Another attempt cannot help."""


class OverBudget(Fatal):
    """The call was not made. Uncaught, it takes the node's `budget` fallback."""


class StateError(Fatal):
    """A field was read or written in a way that its flow does not allow."""


class NotPerformed(Exception):
    """The side effect certainly did not take place, so nobody needs to reconcile it."""


class BadReply(Exception):
    """The model's last reply is unusable, so the next attempt asks again and does not reuse it."""


class TryLater(Exception):
    """The next attempt should not start for `seconds`. No worker is held meanwhile."""

    def __init__(self, message: str, *, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Unverified(Exception):
    """Something stored is missing, or is not what was signed or hashed."""


class Interruption(BaseException):
    """The engine stops a node. Not an `Exception`, so that a node's own handlers let it through."""


class TimedOut(Interruption):
    pass


class TakenAway(Interruption):
    """The attempt no longer owns its visit."""
