"""An agent with one effect, and the turns that a test gives its model."""

from tests.workflow.calls.wire import Say
from vidima import END, START, Agent, AgentState, Flow, Message, Prompt, Replace, ToolCall, tool
from vidima.testing import REAL, InTurn, run_flow

TASK = Prompt("task", "Help.", version="1")
WAITING = "waiting_for_human_review"


class Job(AgentState):
    answer: Replace[str]


def desk(function, *, approval=True, kind="non_idempotent", model=(), **options):
    flow = Flow("desk", Job)
    clerk = Agent(flow, "clerk", TASK, values=lambda job: {}, answer=Job.answer, model=model)
    getattr(clerk, kind)(tool(version="1")(function), approval=approval, **options)
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow


def asks(name, /, **arguments):
    return Message(role="assistant", tool_calls=[ToolCall(tool=name, arguments=arguments)])


def uses(name, /, **arguments):
    return Say("", calls=[(name, arguments)])


def in_the_kit(function, *calls, **options):
    """Each of `calls` is the arguments of one turn's call."""
    turns = InTurn(*(asks(function.__name__, **arguments) for arguments in calls), "Done.")
    return run_flow(desk(function, **options), script={TASK: turns, function.__name__: REAL})


def told(thread):
    """What the model was told of each call, in the kit or in the database."""
    state = thread.state
    messages = state["transcript"] if isinstance(state, dict) else [each.model_dump() for each in state.transcript]
    return [message["text"] for message in messages if message["role"] == "tool"]
