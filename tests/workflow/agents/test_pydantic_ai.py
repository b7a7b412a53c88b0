from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pydantic_ai
import pytest
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import ApprovalRequired, ModelRetry, NativeOutput, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback, NativeTool
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.toolsets import CombinedToolset, FunctionToolset
from pydantic_ai.usage import RequestUsage

from audit.evals.cases import case_from
from audit.evals.checks import Judge
from audit.evals.trials import SpendingCap
from audit.replay import replay, transcript_of
from review.models import ReviewRequest
from tests.harness import run, work
from tests.workflow.agents.desk import TASK, WAITING, Job
from tests.workflow.calls.server import Refuse
from tests.workflow.calls.wire import Say
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Append,
    Budget,
    Flow,
    Input,
    Local,
    Message,
    Patch,
    Price,
    Replace,
    ToolCall,
)
from vidima.testing import REAL, InTurn, Scenario, check_recovery, run_flow
from workflow.errors import FlowError, InvalidInput, Refused
from workflow.store import blobs

PRICE = Price(input="1", output="2")
RECONCILING = "waiting_for_reconciliation"


class Script(FunctionModel):
    """Replies by the number of replies so far: a text, a tool with its arguments, or a list of those."""

    def __init__(self, *replies):
        self.seen = []

        def respond(messages, info):
            self.seen.append((messages, info))
            reply = replies[len(messages) // 2]
            parts = [
                TextPart(each) if isinstance(each, str) else ToolCallPart(*each, tool_call_id=f"id{number}")
                for number, each in enumerate(reply if isinstance(reply, list) else [reply])
            ]
            return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=10))

        super().__init__(respond, model_name="script")

    @property
    def told(self):
        return [part.content for part in self.seen[-1][0][-1].parts]


def desk(agent, classes=lambda clerk: None, *, state=Job, budget=None, **options):
    flow = Flow("desk", state, budget=budget)
    clerk = Agent(flow, "clerk", TASK, values=lambda job: {}, answer=state.answer, pydantic_agent=agent, **options)
    classes(clerk)
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow


def for_real(flow, *tools):
    return run_flow(flow, script=dict.fromkeys([TASK, *tools], REAL))


def editable(*names):
    return lambda clerk: clerk.non_idempotent("refund", approval={"editable": list(names)})


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    def refund(
        payment: str, amount_usd: Annotated[Decimal, Field(le=500)], id: Annotated[UUID, Field(default_factory=uuid4)]
    ):
        ran.append((payment, amount_usd, str(id)))
        return {"paid": amount_usd}

    return refund


REFUND = ("refund", {"payment": "7", "amount_usd": "500"})


def test_an_unclassed_tool_waits_and_gets_what_was_shown(refund, ran):
    model = Script(REFUND, "Done.")
    thread = for_real(desk(pydantic_ai.Agent(model, tools=[refund]), price=PRICE), "refund")
    assert (thread.status, thread.current_nodes, ran) == (WAITING, ["clerk.unclassed.approval"], [])
    shown = thread.state.tool_call.arguments
    assert (thread.approve().status, thread.state.answer) == ("completed", "Done.")
    assert ran == [("7", Decimal(500), shown["id"])]
    assert (len(model.seen), model.told, thread.cost.usd) == (2, [{"paid": "500"}], Decimal("0.00024"))
    assert [message.role for message in thread.state.transcript] == ["user", "assistant", "tool", "assistant"]


def test_a_rejection_goes_to_the_model_and_the_next_call_waits_too(refund, ran):
    model = Script([REFUND, REFUND], "Done.")
    thread = for_real(desk(pydantic_ai.Agent(model, tools=[refund])), "refund").reject("Too much.")
    assert (thread.status, ran) == (WAITING, [])
    assert (thread.approve().status, len(ran), thread.cost.usd) == ("completed", 1, None)
    assert model.told[0].endswith("Their comment: Too much.")


def test_only_the_named_argument_is_edited_and_the_tool_checks_it(refund, ran):
    model = Script(REFUND, "Done.")
    thread = for_real(desk(pydantic_ai.Agent(model, tools=[refund]), editable("amount_usd")), "refund")
    shown = thread.state.tool_call.arguments
    with pytest.raises(InvalidInput, match="500"):
        thread.edit(shown | {"amount_usd": "501"})
    with pytest.raises(Refused):
        thread.edit(shown | {"payment": "8"})
    thread.edit(shown | {"amount_usd": Decimal("12.50")}).approve()
    assert ran == [("7", Decimal("12.50"), shown["id"])]
    assert "12.50" in model.told[0][0]


def test_the_form_keeps_every_digit_of_a_long_id(db, person, client_of, ran):
    def refund(order: int, usd: float):
        ran.append((order, usd))

    agent = pydantic_ai.Agent(Script(("refund", {"order": 4, "usd": 5}), "Done."), tools=[refund])
    thread = run(desk(agent, editable("order", "usd")))
    request, client = ReviewRequest.objects.get(), client_of(person("rita", "reviewer"))
    url = f"/review/{request.id}/edit/"
    assert 'name="arguments.order" value="4"' in client.get(url).text
    edit = {"arguments.order": "1234567890123456790", "arguments.usd": "5.5", "_comment": "Another order"}
    client.post(url, edit | {"_digest": request.manifest_digest})
    work()
    thread.decide()
    assert ran == [(1234567890123456790, 5.5)]


@pytest.mark.sqlite
@pytest.mark.parametrize(("answer", "passes"), [("approved", True), ("edited", True), ("rejected", False)])
def test_a_live_eval_ignores_the_id_that_a_provider_gives_a_call(transactional_db, answer, passes):
    def respond(messages, info):
        is_first = len(messages) == 1
        return ModelResponse([ToolCallPart("refund", {"usd": 5}) if is_first else TextPart("Done.")])

    def refund(usd: int):
        return "Paid."

    flow = desk(pydantic_ai.Agent(FunctionModel(respond), tools=[refund]), editable("usd"), price=PRICE)
    thread = run(flow)
    thread.decide(answer, comment="Seen", **({"edit": {"usd": 4}} if answer == "edited" else {}))
    if answer == "edited":
        thread.decide()
    case = case_from(transcript_of(thread.id), flow.graph, name="case", usual_budget=None, correction=not passes)
    judgement = Judge(flow, SpendingCap(10**9), live=True).judge(case)
    assert (judgement.verdict == "passed", judgement.trial.stop) == (passes, None), judgement.details


def test_an_edit_that_a_validator_would_change_or_refuse_does_not_run(ran):
    def at_most_ten(ctx, amount):
        if amount > 10:
            raise ModelRetry("over the balance")

    def refund(amount: Annotated[int, AfterValidator(lambda amount: amount * 2 if amount < 0 else amount)]):
        ran.append(amount)

    model = Script(("refund", {"amount": 5}), "Done.")
    agent = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(refund, args_validator=at_most_ten)])
    for amount, why in [(-1, "changes the approved value"), (11, "over the balance")]:
        thread = for_real(desk(agent, editable("amount")), "refund").edit({"amount": amount}).approve()
        assert (thread.status, ran) == ("completed", [])
        assert why in model.told[0]


def test_a_tool_waits_wherever_it_comes_from(ran):
    def tools(name, **options):
        async def act():
            ran.append(name)

        return FunctionToolset([pydantic_ai.Tool(act, name=name, **options)])

    @dataclass
    class Adds(AbstractCapability):
        def get_ordering(self):
            return CapabilityOrdering(position="outermost")

        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, tools("added")])

    names = ["bank_look", "dynamic", "inline", "added"]
    toolsets = [tools("look").prefixed("bank"), lambda ctx: tools("dynamic"), tools("inline", durable=False)]
    model = Script([(name, {}) for name in names], "Done.")
    agent = pydantic_ai.Agent(model, toolsets=toolsets, capabilities=[Adds()])
    thread = for_real(desk(agent, lambda clerk: clerk.recorded("look")), *names)
    for done, name in enumerate(names):
        assert (thread.status, thread.state.tool_call.tool, len(ran)) == (WAITING, name, done)
        thread.approve()
    assert (thread.status, ran) == ("completed", ["look", *names[1:]])


@pytest.mark.parametrize("always", [True, False])
def test_a_call_that_the_agent_wants_approved_waits_whatever_its_class(always, ran):
    def look(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        ran.append("look")

    agent = pydantic_ai.Agent(Script(("look", {}), "Done."), tools=[pydantic_ai.Tool(look, requires_approval=always)])
    thread = for_real(desk(agent, lambda clerk: clerk.recorded("look")), "look")
    assert (thread.status, ran) == (WAITING, [])
    assert (thread.approve().status, ran) == ("completed", ["look"])


@pytest.mark.parametrize(("cause", "status"), [(KeyError, "completed"), (TimeoutError, RECONCILING)])
def test_an_effect_that_timed_out_is_not_offered_to_the_model_again(cause, status):
    def pay():
        raise ModelRetry("Try again.") from cause()

    agent = pydantic_ai.Agent(Script(("pay", {}), "Done."), tools=[pay])
    assert for_real(desk(agent, lambda clerk: clerk.non_idempotent("pay")), "pay").status == status


def test_a_tool_gets_the_deps_and_the_key_and_its_inner_agent_is_charged(ran):
    async def pay(ctx: RunContext[str]):
        ran.append((ctx.deps, ctx.metadata["vidima"].key))
        if len(ran) == 1:
            raise ConnectionError
        return (await pydantic_ai.Agent(Script("Paid.")).run("Pay.", usage=ctx.usage)).output

    agent = pydantic_ai.Agent(Script(("pay", {}), "Done."), tools=[pay], deps_type=str)
    thread = for_real(desk(agent, lambda clerk: clerk.idempotent("pay"), deps=lambda job: "ada", price=PRICE), "pay")
    assert (thread.status, ran) == ("completed", [("ada", ran[0][1])] * 2)
    assert (thread.cost.usd, thread.cost.model_input_tokens) == (None, 300)


def test_it_survives_a_crash_at_any_point(ran):
    def look():
        return ["7"]

    def pay():
        ran.append("pay")
        return "Paid."

    asks = Message(role="assistant", tool_calls=[ToolCall(tool=name, arguments={}) for name in ("look", "pay")])
    flow = desk(pydantic_ai.Agent(tools=[look, pay]), lambda clerk: clerk.recorded("look"))
    script = {TASK: InTurn(asks, "Done."), "look": ["7"], "pay": REAL}
    count = lambda: {"pay": len(ran)}  # noqa: E731
    check_recovery(flow, Scenario(script=script, play=lambda thread: thread.approve(), count=count, effects={"pay": 1}))


class Verdict(BaseModel):
    amount: int


class Case(AgentState):
    answer: Replace[Verdict]


@pytest.mark.parametrize("output", [Verdict, NativeOutput(Verdict)])
def test_model_replaces_the_agents_own_and_its_retries_are_turns(output, server):
    agent = pydantic_ai.Agent(output_type=output, instructions="Be brief.")

    @agent.output_validator
    def is_positive(verdict):
        if verdict.amount < 0:
            raise ModelRetry("It must be positive.")
        return verdict

    server.will(Refuse(500), '{"amount": -1}', '{"amount": 1}')
    thread = for_real(desk(agent, state=Case))
    assert (thread.state.answer, thread.path.count("clerk.turn")) == (Verdict(amount=1), 2)
    assert [call.cost_nanos for call in thread.calls] == [0, 20_000, 20_000]
    assert all(words in server.seen[-1].text for words in ("Be brief.", "It must be positive.", "amount"))
    server.will('{"amount": -1}')
    assert for_real(desk(agent, state=Case, max_turns=1)).status == "failed"


def test_each_call_of_a_provider_keeps_its_result_and_its_reasoning(model, server):
    def look(number: int):
        return f"page {number}"

    server.will(Say("", calls=[("look", {"number": 1}), ("look", {"number": 2})], signature="c2lnbmVk"), "Done.")
    flow = desk(pydantic_ai.Agent(Script(), tools=[look]), lambda clerk: clerk.recorded("look"), model=model)
    assert for_real(flow, "look").state.answer == "Done."
    assert 0 < server.seen[1].text.index("page 1") < server.seen[1].text.index("page 2")
    assert model.provider != "anthropic" or "c2lnbmVk" in server.seen[1].text


def test_a_budget_limits_the_output_and_needs_a_price():
    agent = pydantic_ai.Agent(model := Script("Done."))
    assert for_real(desk(agent, budget=Budget(usd="1"))).status == "failed"
    assert for_real(desk(agent, budget=Budget(usd="0.001"), price=PRICE)).status == "failed"
    assert model.seen == []
    assert for_real(desk(agent, budget=Budget(usd="1"), price=PRICE)).status == "completed"
    assert for_real(desk(agent)).status == "completed"
    assert [info.model_settings for _, info in model.seen] == [{"max_tokens": 4096}, None]
    agent.model_settings = {"max_tokens": 7, "temperature": 0.5, "extra_headers": {"key": "secret"}}
    [call] = for_real(desk(agent, budget=Budget(usd="0.001"), price=PRICE)).calls
    assert call.settings == {"max_tokens": 7, "temperature": "0.5"}


def test_a_failing_model_is_retried_and_a_fallback_model_answers():
    def refuse(messages, info):
        raise ModelHTTPError(500, "down")

    thread = for_real(desk(pydantic_ai.Agent(FunctionModel(refuse))))
    assert (thread.status, [call.status for call in thread.calls]) == ("failed", ["failed"] * 3)
    agent = pydantic_ai.Agent(FallbackModel(FunctionModel(refuse), Script("Done.")))
    assert for_real(desk(agent)).state.answer == "Done."


def test_the_agents_own_fallback_and_an_inner_agent_are_priced_and_replayed(db, server):
    async def ask(ctx: RunContext):
        return (await pydantic_ai.Agent("openai-chat:gpt-4o-mini").run("Why?", usage=ctx.usage)).output

    mini = {"tokens": (1000, 100), "model": "gpt-4o-mini"}
    server.will(Refuse(400), Say("", calls=[("ask", {})], **mini), Say("So.", **mini), "Done.")
    agent = pydantic_ai.Agent(
        "openai-chat:gpt-4o", tools=[ask], capabilities=[ModelFallback("openai-chat:gpt-4o-mini")]
    )
    thread = run(flow := desk(agent, lambda clerk: clerk.recorded("ask")))
    assert [(call.model, call.cost_nanos) for call in thread.calls() if call.kind == "model"] == [
        ("openai:gpt-4o", 0),
        ("openai:gpt-4o-mini", 210_000),
        ("inner agent", 210_000),
        ("openai:gpt-4o", 75_000),
    ]
    assert (replay(transcript_of(thread.id), flow).difference, len(server.seen)) == (None, 4)


def test_a_provider_may_not_call_an_mcp_server():
    tool = MCPServerTool(id="bank", url="https://bank.invalid/mcp")
    thread = for_real(desk(pydantic_ai.Agent(Script("Done."), capabilities=[NativeTool(tool)])))
    assert (thread.status, thread.calls) == ("failed", [])
    assert "unapproved" in thread.content(thread.steps[-1].error_ref)


def test_a_toolset_that_is_added_while_a_call_waits_does_not_stop_it(refund, ran):
    agent = pydantic_ai.Agent(Script(REFUND, "Done."), tools=[refund])
    thread = for_real(desk(agent), "refund")
    agent.toolset(lambda ctx: FunctionToolset())
    assert (thread.approve().status, len(ran)) == ("completed", 1)


def test_each_item_of_a_map_has_a_run_of_its_own():
    class Letters(AgentState):
        names: Input[list[str]]
        answer: Local[str]
        answers: Append[str]

    def respond(messages, info):
        last = messages[-1].parts[-1]
        return ModelResponse([TextPart(last.content) if len(messages) > 1 else ToolCallPart("sign", {})])

    def sign(ctx: RunContext[str]):
        return ctx.deps

    flow = Flow("letters", Letters)
    options = {"values": lambda s: {}, "answer": Letters.answer, "deps": lambda s: s.answer}
    clerk = Agent(
        flow, "clerk", TASK, pydantic_agent=pydantic_ai.Agent(FunctionModel(respond), tools=[sign]), **options
    )

    @flow.pure()
    def split(state, ctx):
        return Patch()

    @flow.pure(writes=[Letters.answer])
    def pick(state, ctx):
        return Letters.answer.set(ctx.item(Letters.names))

    @flow.pure(writes=[Letters.answers])
    def keep(state, ctx):
        return Letters.answers.add(state.answer)

    @flow.pure()
    def join(state, ctx):
        return Patch()

    flow.chain(START, split)
    flow.map(split, over=Letters.names, to=pick, join=join)
    flow.chain(pick, clerk.start)
    clerk.then(keep)
    flow.chain(keep, join, END)
    thread = run_flow(flow, {"names": ["ada", "bo"]}, script={TASK: REAL, "sign": REAL})
    assert thread.approve(item=1).approve(item=0).state.answers == ["ada", "bo"]


def test_a_run_that_takes_another_path_when_it_is_rebuilt_calls_nothing(refund, ran):
    offered = [True]
    tool = pydantic_ai.Tool(refund, prepare=lambda ctx, definition: definition if offered else None)
    thread = for_real(desk(pydantic_ai.Agent(Script(REFUND, "Done."), tools=[tool])), "refund")
    offered.clear()
    assert (thread.approve().status, ran) == ("failed", [])


@pytest.mark.parametrize(
    ("classes", "fault"),
    [
        (editable("amount"), "no argument `amount`"),
        (lambda clerk: clerk.recorded("*"), "nobody classed"),
        (lambda clerk: clerk.recorded(print), "with a string"),
        (lambda clerk: clerk.recorded("turn"), "cannot be called"),
    ],
)
def test_a_wrong_declaration_is_refused(classes, fault, refund):
    with pytest.raises(FlowError, match=fault):
        _ = desk(pydantic_ai.Agent(Script(), tools=[refund]), classes).graph


def test_storage_grows_in_step_with_turns_and_the_thread_replays(db):
    def page(number: int):
        return f"Page {number} says this. " * 100

    def read(turns):
        replies = ([f"Thought {turn} is this. " * 20, ("page", {"number": turn})] for turn in range(turns))
        agent = pydantic_ai.Agent(Script(*replies, "Done."), tools=[page])
        flow = desk(agent, lambda clerk: clerk.recorded("page"), max_turns=30)
        return run(flow), flow

    (few, flow), (many, _) = read(3), read(24)
    assert many.status == "completed"
    assert blobs.content_of(many.id).size <= 9 * blobs.content_of(few.id).size
    assert sum(body.count(page(2).encode()) for body in blobs.stored_bodies(many.id).values()) == 1
    assert replay(transcript_of(few.id), flow).difference is None
