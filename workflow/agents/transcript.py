"""Reading where an agent stands from its transcript."""

from collections.abc import Sequence

from workflow.calls.messages import Message, ToolCall


def current_run(transcript: Sequence[Message]) -> Sequence[Message]:
    """From the newest task on. What came before it belongs to another agent, or to an earlier task."""
    return transcript[max(index for index, message in enumerate(transcript) if message.role == "user") :]


def last_turn(transcript: Sequence[Message]) -> tuple[Sequence[ToolCall], int]:
    """The tool calls of the model's newest message, and how many of them have been answered."""
    answered, message = next((n, each) for n, each in enumerate(reversed(transcript)) if each.role != "tool")
    return message.tool_calls, answered
