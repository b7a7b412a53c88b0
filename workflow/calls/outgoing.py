from dataclasses import replace
from typing import Protocol, TypeVar

from workflow.calls.secrets import scrub
from workflow.rules.spending import Reply, Request
from workflow.rules.words import CallStatus

T_co = TypeVar("T_co", covariant=True)


class Outgoing(Protocol[T_co]):
    """A call that is ready to be made."""

    @property
    def request(self) -> Request: ...

    def send(self) -> Reply:
        """Make the call. A failure that is to be recorded and raised comes as `CallFailed`."""

    def read(self, body: bytes) -> T_co:
        """The value that the node gets. It comes from the stored reply, so a reuse gives the same."""


class CallFailed(Exception):
    def __init__(self, reply: Reply, error: BaseException) -> None:
        super().__init__(reply.reason)
        self.reply = reply
        self.error = error  # what the node is to see


def raised(error: BaseException, *, cost_nanos: int = 0) -> CallFailed:
    """For an exception from the code that a call ran."""
    reason = f"raised {type(error).__name__}"
    reply = Reply(status=CallStatus.FAILED, reason=reason, error=scrub(str(error)), cost_nanos=cost_nanos)
    return CallFailed(replace(reply, estimated=cost_nanos > 0), error)
