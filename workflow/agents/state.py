"""An agent's state fields, and the reader that finds its progress in the transcript."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self, get_type_hints

from workflow.calls.messages import Message, ToolCall
from workflow.calls.model_call import ModelCall
from workflow.coroutines import awaited
from workflow.definition.attachments import Attachment, request_json
from workflow.definition.converters import AlreadyStored
from workflow.definition.state import Append, Field, Local, Patch, Replace, State
from workflow.definition.stored_json import Json
from workflow.errors import Fatal, FlowError, StateError


class AgentState(State):
    """The fields that agents work in. A flow with an agent subclasses this."""

    transcript: Append[Message]
    # The next call to run, which is what a reviewer approves. Its arguments are in stored form.
    tool_call: Local[Annotated[ToolCall, AlreadyStored]]
    tool_result: Local[str]


class Output(NamedTuple):
    """Where an agent's answer goes."""

    annotation: Any
    writes: Sequence[Field[Any]]
    function: Callable[[Any], object]

    @classmethod
    def of(cls, owner: str, answer: object, writes: Sequence[Field[Any]], *, needs_type: bool) -> Self:
        if isinstance(answer, Replace) and not writes:
            return cls(answer.annotation, [answer], answer.set)
        if isinstance(answer, Field) or not (callable(answer) and writes):
            raise FlowError(
                f"{owner} takes as `answer` a Replace or Local field, or a function together with `writes`."
            )
        if not needs_type:
            return cls(Any, writes, answer)
        first = next(iter(inspect.signature(answer).parameters), "")
        hints: dict[str, Any] = get_type_hints(answer, include_extras=True) if inspect.isroutine(answer) else {}
        if first not in hints:
            raise FlowError(f"{owner} needs the answer's type, so annotate the parameter of its `answer` function.")
        return cls(hints[first], writes, answer)

    def patch(self, answer: object) -> Patch:
        if not isinstance(patch := awaited(self.function(answer)), Patch):
            raise Fatal(f"`answer` returned {type(patch).__name__}, not a Patch")
        return patch


def checked_files(files: object) -> tuple[Attachment, ...]:
    if not (isinstance(files, list | tuple) and all(isinstance(file, Attachment) for file in files)):
        raise Fatal("`attachments` of an agent must return a list of `Attachment`s")
    return tuple(files)


class _Entry(NamedTuple):
    stored: Json  # kept, so that its id is not reused
    message: Message
    json: bytes


class TranscriptReader:
    """Reads a stored transcript from its end. It decodes and serializes each message once, however often it is read."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def current_run(self, stored: Sequence[Json]) -> tuple[list[Message], list[bytes]]:
        """The messages from the newest task on, and their JSON. Earlier ones belong to another agent or task."""
        run = self._back_to(stored, lambda role: role == "user")
        self._entries = {id(entry.stored): entry for entry in run}
        return [entry.message for entry in run], [entry.json for entry in run]

    def last_turn(self, stored: Sequence[Json]) -> tuple[Sequence[ToolCall], int]:
        """The tool calls of the model's newest message, and how many of them have been answered."""
        asked, *answers = self._back_to(stored, lambda role: role != "tool")
        return asked.message.tool_calls, len(answers)

    def _back_to(self, stored: Sequence[Json], is_first: Callable[[str], bool]) -> list[_Entry]:
        entries = []
        for item in reversed(stored):
            if id(item) not in self._entries:
                (message,) = AgentState.transcript.decode([item])
                self._entries[id(item)] = _Entry(item, message, request_json(message, with_names=False))
            entries.append(self._entries[id(item)])
            if is_first(entries[-1].message.role):
                return entries[::-1]
        raise StateError("the field `transcript` has lost the agent's task")


class Turn(ModelCall):
    """A model call whose reply may be tool calls, so its reply is stored as a whole message."""

    def stored(self, message: Message) -> bytes:
        return message.model_dump_json().encode()

    def read(self, body: bytes) -> Message:
        return Message.model_validate_json(body)
