from workflow.calls.messages import Message, ToolCall
from workflow.definition.fields import Append, Local
from workflow.definition.state import State


class AgentState(State):
    """The fields that agents work in. A flow with an agent subclasses this."""

    transcript: Append[Message]
    tool_call: Local[ToolCall]  # the one that is to run next, and so what a reviewer approves
    tool_result: Local[str]
