"""Every name that `import vidima` offers."""

from vidima.threads import cancel, events, home, result, send, start, status
from workflow.agents.agent import Agent
from workflow.agents.state import AgentState
from workflow.calls.messages import Conversation, Message, ToolCall
from workflow.calls.model_call import Prompt
from workflow.calls.models import Model, Models, StandIn
from workflow.calls.prices import Price
from workflow.calls.tools import Tool, tool
from workflow.definition.attachments import Attachment
from workflow.definition.limits import Limit
from workflow.definition.nodes import CANCEL, END, FAIL, START, Approval, Gate, Node
from workflow.definition.state import Append, Field, Input, Local, Patch, Replace, State, Sum
from workflow.definition.values import Approved, Budget, Choice, Decision, Failure, Passage, PolicyResult, Risk
from workflow.errors import (
    BadReply,
    Fatal,
    FlowError,
    InvalidInput,
    NotPerformed,
    OverBudget,
    Refused,
    ThreadFailed,
    TryLater,
)
from workflow.machine.feed import ThreadEvent
from workflow.runtime.context import Context
from workflow.runtime.flow import EffectOptions, Flow, IdempotentOptions, Options, RetryOptions
from workflow.workspaces import Workspace

__all__ = [
    "CANCEL", "END", "FAIL", "START", "Agent", "AgentState", "Append", "Approval", "Approved", "Attachment", "BadReply",
    "Budget", "Choice", "Context", "Conversation", "Decision", "EffectOptions", "Failure", "Fatal", "Field", "Flow",
    "FlowError", "Gate", "IdempotentOptions", "Input", "InvalidInput", "Limit", "Local", "Message", "Model", "Models",
    "Node", "NotPerformed", "Options", "OverBudget", "Passage", "Patch", "PolicyResult", "Price", "Prompt", "Refused",
    "Replace", "RetryOptions", "Risk", "StandIn", "State", "Sum", "ThreadEvent", "ThreadFailed", "Tool", "ToolCall",
    "TryLater", "Workspace", "cancel", "events", "home", "result", "send", "start", "status", "tool",
]  # fmt: skip
