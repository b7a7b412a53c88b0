"""An agent's state fields, and the functions that read its progress from the transcript."""

from collections.abc import Sequence
from typing import Annotated

from workflow.calls.messages import Message, ToolCall
from workflow.calls.model_call import ModelCall
from workflow.definition.converters import AlreadyStored
from workflow.definition.state import Append, Local, State


class AgentState(State):
    """The fields that agents work in. A flow with an agent subclasses this."""

    transcript: Append[Message]
    # The next call to run, which is what a reviewer approves. Its arguments are in stored form.
    tool_call: Local[Annotated[ToolCall, AlreadyStored]]
    tool_result: Local[str]


def current_run(transcript: Sequence[Message]) -> Sequence[Message]:
    """The messages from the newest task on. Earlier ones belong to another agent, or to an earlier task."""
    return transcript[max(index for index, message in enumerate(transcript) if message.role == "user") :]


def last_turn(transcript: Sequence[Message]) -> tuple[Sequence[ToolCall], int]:
    """The tool calls of the model's newest message, and how many of them have been answered."""
    answered, message = next((n, each) for n, each in enumerate(reversed(transcript)) if each.role != "tool")
    return message.tool_calls, answered


class Turn(ModelCall):
    """A model call whose reply may be tool calls, so its reply is stored as a whole message."""

    def stored(self, message: Message) -> bytes:
        return message.model_dump_json().encode()

    def read(self, body: bytes) -> Message:
        return Message.model_validate_json(body)
