"""The errors of model and tool calls, and the removal of secrets from their text."""

import os
import re
from dataclasses import replace

from workflow.errors import Fatal, NotPerformed, TryLater
from workflow.machine.budgets import CallResult
from workflow.machine.enums import CallStatus
from workflow.machine.reasons import Code
from workflow.machine.wording import for_node

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,200}):[^\s/@]{1,200}@")
_SHORTEST_SECRET = 8

_named_as_keys: set[str] = set()


class ModelUnavailable(TryLater):
    """The model's server was busy, failing or unreachable."""

    is_outage = False  # it would refuse other requests too
    waits_for: tuple[str, ...] = ()  # the paused endpoints that its node may wait for, without spending an attempt


class ModelRefused(Fatal):
    """The request, the key or the model's name is invalid."""


class CallFailed(Exception):
    """A failed call, with the result to record for it."""

    def __init__(self, reply: CallResult, error: BaseException) -> None:
        super().__init__(for_node(reply.reason))
        self.reply = reply
        self.error = error  # raised in the node


def reason_for(error: BaseException) -> str:
    is_declined = isinstance(error, NotPerformed) and error.retry is False
    return (Code.DECLINED if is_declined else Code.RAISED)(type(error).__name__)


def raised(error: BaseException, *, cost_nanos: int | None = 0) -> CallFailed:
    """The failure of a call whose own code raised `error`."""
    reply = CallResult(
        status=CallStatus.FAILED, reason=reason_for(error), error=scrub(str(error)), cost_nanos=cost_nanos
    )
    return CallFailed(replace(reply, estimated=bool(cost_nanos)), error)


def is_retryable(http_status: int) -> bool:
    return http_status >= 500 or http_status in (408, 409, 425, 429)


def key_in(variable: str) -> str:
    """The API key in an environment variable, which `scrub` removes from then on, whatever its name."""
    _named_as_keys.add(variable)
    return os.environ.get(variable, "").strip()


def scrub(text: str) -> str:
    """Error text without the secrets of this process's environment, which services often echo."""
    for name, value in os.environ.items():
        if len(secret := value.strip()) >= _SHORTEST_SECRET and (_SECRET_NAME.search(name) or name in _named_as_keys):
            text = text.replace(secret, f"[{name}]")
    return _URL_PASSWORD.sub(r"\1:[password]@", text)
