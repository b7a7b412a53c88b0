"""Both kinds of agent send files with their prompt, and can fill several fields from their answer."""

import pydantic_ai
import pytest
from pydantic import BaseModel

from audit.replay import replay, transcript_of
from tests.harness import run
from tests.workflow.agents.desk import TASK
from tests.workflow.agents.test_pydantic_ai import PRICE, Script
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Attachment,
    Budget,
    Flow,
    Input,
    Message,
    Replace,
    StandIn,
    ToolCall,
    tool,
)
from vidima.testing import REAL, run_flow
from workflow.errors import FlowError

pytestmark = pytest.mark.sqlite
kinds = pytest.mark.parametrize("kind", ["own", "pydantic-ai"])


class Claim(AgentState):
    scan: Input[Attachment]
    answer: Replace[str]


class Measurer(StandIn):
    def answer(self, conversation):
        [scan] = next(message.attachments for message in conversation.messages if message.role == "user")
        if conversation.messages[-1].role == "user":
            return Message(role="assistant", tool_calls=[ToolCall(tool="stamp", arguments={})])
        return Message(role="assistant", text=f"{len(scan.data)} bytes of {scan.media_type}")


def stamp() -> str:
    """Stamp it."""
    return "Stamped."


def claims(kind, attachments=lambda claim: [claim.scan], agent=None, **options):
    flow = Flow("claims", Claim, budget=Budget(usd="0.05"))
    if kind != "own":
        options["pydantic_agent"] = agent or pydantic_ai.Agent(tools=[stamp])
    if not agent:
        options["model"] = Measurer("measurer", price=PRICE)
    clerk = Agent(flow, "clerk", TASK, values=lambda claim: {}, answer=Claim.answer, attachments=attachments, **options)
    clerk.idempotent(tool(version="1")(stamp) if kind == "own" else "stamp", approval={"evidence": []})
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow


@kinds
def test_each_turn_has_the_file_which_may_be_larger_than_a_value_and_reserves_its_own_max_tokens(db, configure, kind):
    configure(max_value_bytes=50_000)
    flow = claims(kind)
    thread = run(flow, scan=Attachment.of(b"x" * 100_000, "application/pdf", name="scan.pdf", max_tokens=2_000))
    thread.decide()
    assert (thread.status, thread.state["answer"]) == ("completed", "100000 bytes of application/pdf")
    assert replay(transcript_of(thread.id), flow).difference is None


def test_the_agents_own_model_gets_the_file():
    model = Script("Read.")
    flow = claims("pydantic-ai", agent=pydantic_ai.Agent(model), price=PRICE)
    thread = run_flow(flow, {"scan": Attachment.of(b"%PDF-", "application/pdf", max_tokens=9)}, script={TASK: REAL})
    [[_, file]] = model.told
    assert (thread.state.answer, file.data, file.media_type) == ("Read.", b"%PDF-", "application/pdf")


@kinds
def test_anything_but_a_function_that_gives_a_list_of_files_is_refused(kind):
    with pytest.raises(FlowError, match="`attachments` of clerk must be a function"):
        claims(kind, [Claim.scan])
    thread = run_flow(claims(kind, lambda claim: claim.scan), {"scan": Attachment.of(b"x", "text/plain")})
    assert thread.status == "failed" and "must return a list" in thread.reason


class Split(AgentState):
    first: Replace[int]
    second: Replace[int]


class Pair(BaseModel):
    first: int
    second: int


def unpack(pair: Pair):
    return Split.first.set(pair.first) | Split.second.set(pair.second)


def splitter(kind, answer=unpack, writes=(Split.first, Split.second)):
    flow = Flow("split", Split)
    agent = None if kind == "own" else pydantic_ai.Agent(output_type=Pair, tools=[stamp])
    model = StandIn("counter", lambda *_: '{"first": 1, "second": 2}', price=PRICE)
    clerk = Agent(
        flow, "clerk", TASK, values=lambda s: {}, answer=answer, writes=writes, model=model, pydantic_agent=agent
    )
    clerk.recorded(tool(version="1")(stamp) if kind == "own" else "stamp")
    review = flow.gate("review", subject=Split.second)
    flow.chain(START, clerk.start)
    clerk.then(review)
    flow.outcomes(review, approved=END, rejected=END)
    return flow


@kinds
def test_a_function_fills_several_fields_and_a_request_names_the_call_behind_one(db, kind):
    thread = run(splitter(kind))
    [origin] = thread.requests()[0].data["manifest"]["subject"]["origins"]
    assert (thread.state["first"], thread.state["second"], origin["model"]) == (1, 2, "counter")


def test_an_answer_that_cannot_work_is_refused():
    for options in ({"writes": ()}, {"answer": Split.first}, {"answer": Split.transcript, "writes": ()}):
        with pytest.raises(FlowError, match="a function together with `writes`"):
            splitter("own", **options)
    with pytest.raises(FlowError, match="annotate the parameter"):
        splitter("own", lambda pair: unpack(pair))
    thread = run_flow(splitter("pydantic-ai", lambda pair: pair), script={TASK: REAL})
    assert thread.status == "failed" and "returned Pair, not a Patch" in thread.reason
