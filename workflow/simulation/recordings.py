"""Recorded replies to calls, which replay and evals return in place of making the calls again."""

import builtins
import threading
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator
from pydantic_core import from_json, to_json

from workflow import errors
from workflow.calls.errors import CallFailed, ModelRefused, ModelUnavailable, is_retryable, reason_for
from workflow.calls.model_call import UNFINISHED
from workflow.definition.attachments import as_recorded_now
from workflow.machine.budgets import MODEL, TOOL, CallRequest, CallResult
from workflow.machine.enums import CallStatus, StepStatus
from workflow.machine.reasons import Code, Reason, code_of, parts_of, read
from workflow.machine.state import CallRecord, StepRecord
from workflow.machine.wording import for_node
from workflow.money import MAX_DOLLARS, from_nanos, to_nanos
from workflow.simulation.store import Transcript

# These members of a request are ignored when it is matched with a recording.
_IGNORED_IN_MATCH = ("format", "model", "settings", "output", "tool", "version")
_REFUSALS = (Code.NOT_SENT, Code.OVER_QUOTA, Code.PROMPT_CUT)
_BAD_REPLIES = (
    *UNFINISHED.values(),
    Code.REPLY_TOO_LARGE,
    Code.REPLY_ASKS_FOR_TOOL,
    Code.REPLY_EMPTY,
    Code.REPLY_WRONG_SHAPE,
)


class Raised(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    type: str
    message: str = ""
    retry: bool = True  # of a `NotPerformed`

    def rebuilt(self) -> Exception:
        """An exception that the same handlers catch. Its constructor is never called: only its text was kept."""
        loaded = (cls for cls in _subclasses(Exception) if cls.__name__ == self.type and cls.__module__ != __name__)
        base = getattr(errors, self.type, None) or getattr(builtins, self.type, None) or next(loaded, None)
        parts = {"__init__": Exception.__init__, "__str__": lambda _: self.message, "seconds": 0}
        parts |= {} if self.retry else {"retry": False}
        is_exception = isinstance(base, type) and issubclass(base, Exception)
        try:
            rebuilt = type(self.type, (cast(type, base) if is_exception else Exception,), parts)
        except TypeError:  # the class cannot be subclassed
            rebuilt = type(self.type, (Exception,), parts)
        return cast(Exception, rebuilt(self.message))


class RecordedCall(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["model", "tool"]
    name: str  # of the prompt or the tool
    version: str = ""
    model: str = ""
    request: dict[str, Any] | None = None  # without it, the recording answers any request of its name
    continues: bool = False  # its request leaves out the messages of the last call of its name
    reply: Any = None
    error: Raised | None = None
    input_tokens: NonNegativeInt = 0
    output_tokens: NonNegativeInt = 0
    usd: Decimal | None = Field(default=Decimal(0), ge=0, le=MAX_DOLLARS)

    @field_validator("request")
    @classmethod
    def _with_references(cls, request: dict[str, Any] | None) -> Any:
        """Release 0.1 recorded files in base64."""
        return request and from_json(as_recorded_now(to_json(request)))

    def answer(self) -> CallResult:
        spent: dict[str, Any] = {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cost_nanos": None if self.usd is None else to_nanos(self.usd),
        }
        if self.error:
            error = self.error.rebuilt()
            failed = CallResult(status=CallStatus.FAILED, reason=reason_for(error), error=self.error.message, **spent)
            raise CallFailed(failed, error)
        is_text = self.kind == MODEL and isinstance(self.reply, str)
        return CallResult(body=self.reply.encode() if is_text else to_json(self.reply), answered_by=self.model, **spent)


class Recordings:
    """Equal requests get their recordings in turn, and then the last one again."""

    def __init__(self, calls: Iterable[RecordedCall]) -> None:
        self.calls = list(in_full(calls))
        self._unused = dict(enumerate(self.calls))
        self._lock = threading.Lock()

    def add(self, call: RecordedCall) -> None:
        self._unused[len(self.calls)] = call
        self.calls.append(call)

    def take(self, request: CallRequest, *, whatever_was_asked: bool = False) -> RecordedCall | None:
        question = asked(request.body)

        def named(calls: Iterable[tuple[int, RecordedCall]]) -> Iterator[tuple[int, RecordedCall]]:
            return ((i, call) for i, call in calls if (call.kind, call.name) == (request.kind, request.name))

        with self._lock:
            # It is usually the first that is unused, which saves reading the others.
            chosen = next((i for i, call in named(self._unused.items()) if call.request == question), None)
            if chosen is None:
                calls = dict(named(enumerate(self.calls)))
                matches = [i for i, call in calls.items() if call.request == question]
                matches = matches or [i for i, call in calls.items() if whatever_was_asked or call.request is None]
                if not matches:
                    return None
                chosen = next((i for i in matches if i in self._unused), matches[-1])
            self._unused.pop(chosen, None)
            return self.calls[chosen]

    def why_none(self, request: CallRequest) -> str:
        verb, noun = ("asks the prompt", "text") if request.kind == MODEL else ("calls the tool", "arguments")
        versions = [call.version for call in self.calls if (call.kind, call.name) == (request.kind, request.name)]
        if not versions:
            return f"it {verb} {request.name}, and there is no recording of that"
        changed = f" (version {versions[-1]} then, {request.version} now)" if versions[-1] != request.version else ""
        return f"it {verb} {request.name} with other {noun} than before{changed}, and there is no recording of that"


def abridged(calls: Iterable[RecordedCall]) -> Iterator[RecordedCall]:
    """Leave out of each request the conversation that the last call of its name had."""
    last: dict[tuple[str, str], list[Any]] = {}
    for call in calls:
        system, messages = _messages_of(call)
        earlier, last[call.kind, call.name] = last.get((call.kind, call.name), []), messages
        is_longer = 0 < len(earlier) < len(messages) and messages[: len(earlier)] == earlier
        yield _with_messages(call, system + messages[len(earlier) :], continues=True) if is_longer else call


def in_full(calls: Iterable[RecordedCall]) -> Iterator[RecordedCall]:
    """The inverse of `abridged`."""
    last: dict[tuple[str, str], list[Any]] = {}
    for call in calls:
        system, messages = _messages_of(call)
        if call.continues:
            messages = last.get((call.kind, call.name), []) + messages
        last[call.kind, call.name] = messages
        yield _with_messages(call, system + messages, continues=False) if call.continues else call


def _messages_of(call: RecordedCall) -> tuple[list[Any], list[Any]]:
    """Any system message, which may differ on each turn, and the others."""
    match (call.request or {}).get("messages"):
        case [{"role": "system"} as system, *others]:
            return [system], others
        case [*others]:
            return [], others
    return [], []


def _with_messages(call: RecordedCall, messages: list[Any], *, continues: bool) -> RecordedCall:
    return call.model_copy(update={"request": {**(call.request or {}), "messages": messages}, "continues": continues})


def texts_in(calls: Iterable[RecordedCall]) -> set[str]:
    """The text of each message that was sent to a model."""
    requests = (call.request or {} for call in calls if call.kind == MODEL)
    return {message.get("text", "") for request in requests for message in request.get("messages", ())}


def asked(body: bytes) -> dict[str, Any]:
    return {key: value for key, value in from_json(body).items() if key not in _IGNORED_IN_MATCH}


def recorded(transcript: Transcript, call: CallRecord) -> RecordedCall:
    answered = call.status in (CallStatus.COMPLETED, CallStatus.REUSED, CallStatus.REJECTED)
    body = transcript.text(call.reply_ref) if answered else None
    return RecordedCall(
        kind="tool" if call.kind == TOOL else "model",
        name=call.name,
        version=call.version,
        model=call.model,
        request=asked(transcript.blob(call.request_ref)),
        reply=from_json(body) if body and call.kind == TOOL else body,
        error=None if answered else _raised(transcript, call),
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        usd=None if call.cost_nanos is None else from_nanos(call.cost_nanos),
    )


def answered_calls(transcript: Transcript) -> dict[int, CallRecord]:
    """By number, the calls that gave a node a reply or an error which it acted on."""
    parts = (part for call in transcript.calls.values() for part in parts_of(call.reason))
    replaced = {figures[0] for code, *figures in parts if code == Code.REPLACES_CALL.value}
    return {
        number: call
        for number, call in transcript.calls.items()
        if number not in replaced and _was_answered(call, transcript.steps[call.step])
    }


def _was_answered(call: CallRecord, step: StepRecord) -> bool:
    if code_of(call.reason) == Code.CHARGED:
        return False
    if call.status in (CallStatus.FAILED, CallStatus.LOST):
        # A deferred step has no outcome, and the next step makes its failed calls again.
        return (call.status == CallStatus.FAILED or bool(call.error_ref)) and step.status != StepStatus.DEFERRED
    return call.status not in (CallStatus.RUNNING, CallStatus.REUSED)


def _raised(transcript: Transcript, call: CallRecord) -> Raised:
    """A tool's error class is recorded. A model's is inferred from how its attempt ended."""
    step = transcript.steps[call.step]
    by_step = _error_class(step.reason) if code_of(step.reason) in (Code.RAISED, Code.BAD_REPLY) else None
    is_last = not any(each.step == call.step and each.number > call.number for each in transcript.calls.values())
    if call.kind == MODEL and is_last and by_step:
        return Raised(type=by_step, message=transcript.error(step))
    message = transcript.text(call.error_ref) or for_node(call.reason)
    return Raised(
        type=_error_class(call.reason), message=message, retry=_last_part(call.reason)[0] != Code.DECLINED.value
    )


def _last_part(stored: str) -> Reason:
    return (parts_of(stored) or [read(stored)])[-1]


def _error_class(stored: str) -> str:
    """The name of the error that a node caught, by the last part of a step's or a call's reason."""
    value, *figures = _last_part(stored)
    code = Code(value)
    if code in (Code.RAISED, Code.DECLINED):
        return str(figures[0])
    if code == Code.BAD_REPLY or code in _BAD_REPLIES:
        return errors.BadReply.__name__
    refused = code in _REFUSALS or (code == Code.HTTP_STATUS and not is_retryable(figures[0]))
    return (ModelRefused if refused else ModelUnavailable).__name__


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
