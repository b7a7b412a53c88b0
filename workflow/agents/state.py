from typing import Annotated

from workflow.calls.messages import Message, ToolCall
from workflow.definition.converters import AlreadyStored
from workflow.definition.fields import Append, Local
from workflow.definition.state import State


class AgentState(State):
    """The fields that agents work in. A flow with an agent subclasses this."""

    transcript: Append[Message]
    # The one that is to run next, and so what a reviewer approves. Its arguments are as its tool's codec stored them.
    tool_call: Local[Annotated[ToolCall, AlreadyStored]]
    tool_result: Local[str]
