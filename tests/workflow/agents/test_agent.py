from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from review.models import ReviewRequest
from tests.harness import ADA, pass_time, run, work
from tests.workflow.calls.wire import Say
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Budget,
    Context,
    Flow,
    FlowError,
    Input,
    Message,
    Prompt,
    Replace,
    State,
    ToolCall,
    tool,
)
from vidima.testing import InTurn, run_flow
from workflow.actions import raise_budget

pytestmark = pytest.mark.django_db

TASK = Prompt("task", "Help with this.", system="You serve {{ user }}.", version="1")
WAITING = "waiting_for_human_review"


class Verdict(BaseModel):
    paid: bool


class Job(AgentState):
    user: Input[str] = Input("uma")
    answer: Replace[str]
    verdict: Replace[Verdict]


class Desk:
    """An agent with a tool of each class, and what they have done."""

    def __init__(self, model=(), *, budget=None, approval=True, max_turns=4, answer=Job.answer, trouble=None):
        self.paid, self.keys = [], []

        @tool(version="1")
        async def balance(account: str, job: Job) -> dict[str, str]:
            """An account's balance."""
            if account == "broken":
                raise LookupError("No such account.")
            return {"owner": job.user, "usd": "12"}

        @tool(version="1")
        def pay(usd: Decimal, memo: str = "none") -> str:
            self.paid.append((usd, memo))
            if trouble:
                raise trouble
            return "Paid."

        @tool(version="1")
        def notify(ctx: Context) -> None:
            self.keys.append(ctx.key)
            if ctx.attempt == 1:
                raise TimeoutError

        self.flow = Flow("desk", Job, budget=budget)
        self.agent = agent = Agent(
            self.flow,
            "agent",
            TASK,
            values=lambda job: {"user": job.user},
            answer=answer,
            model=model,
            max_turns=max_turns,
        )
        agent.recorded(balance)
        agent.non_idempotent(pay, approval=approval)
        agent.idempotent(notify)
        self.flow.chain(START, agent.start)
        agent.then(END)


def uses(name, **arguments):
    return Say("", calls=[(name, arguments)])


def results(thread):
    return [message["text"] for message in thread.state["transcript"] if message["role"] == "tool"]


def test_the_model_picks_tools_until_it_answers(server, model):
    server.will(Say("Looking.", calls=[("balance", {"account": "a"}), ("balance", {"account": "b"})]), "You have $12.")
    thread = run(Desk(model).flow)
    assert thread.state["answer"] == "You have $12."
    assert thread.path == ["agent", "agent.turn", *["agent.balance", "agent.report"] * 2, "agent.turn"]
    assert [call.name for call in thread.calls()] == ["task", "balance", "balance", "task"]
    first, second = (seen.text for seen in server.seen)
    assert all(told in first for told in ("An account's balance.", "You serve uma.", '"account"'))
    assert ('"job"' in first, '"ctx"' in first, second.count("owner")) == (False, False, 2)


@pytest.mark.sqlite
@pytest.mark.parametrize("provider", ["anthropic", "google"])
def test_signed_reasoning_goes_back_with_the_results(server, model):
    server.will(Say("", calls=[("balance", {"account": "a"})], signature="c2lnbmVkIGl0"), "Done.")
    assert run(Desk(model).flow).status == "completed"
    assert "c2lnbmVkIGl0" in server.seen[1].text


def test_an_agent_that_repeats_a_useless_call_stops_at_its_cap(server, model):
    server.will(uses("balance", account="a"))
    thread = run(Desk(model).flow)
    assert (thread.status, len(server.seen)) == ("failed", 4)
    assert thread.reason == "agent.turn reached its cap of 4 visits"


def test_the_reviewer_sees_the_exact_arguments_and_those_run(server, model, person, client_of):
    server.will(uses("pay", usd="12.50"), "Paid it.")
    thread = run((desk := Desk(model)).flow)
    assert (thread.status, desk.paid) == (WAITING, [])
    assert thread.state["tool_call"] == {"tool": "pay", "arguments": {"usd": "12.50", "memo": "none"}}
    shown = client_of(person("rhea", "reviewer")).get(f"/review/{ReviewRequest.objects.get().pk}/").text
    assert "12.50" in shown
    thread.decide("approved")
    assert (thread.state["answer"], desk.paid, len(server.seen)) == ("Paid it.", [(Decimal("12.50"), "none")], 2)


def test_a_rejection_goes_back_to_the_model_and_each_call_needs_its_own_approval(server):
    server.will(uses("pay", usd=500), Say("", calls=[("pay", {"usd": 50}), ("pay", {"usd": 5})]), "Done.")
    thread = run((desk := Desk()).flow)
    thread.decide("rejected", comment="Fifty at most.")
    assert (desk.paid, "Fifty at most." in server.seen[1].body["messages"][-1]["content"]) == ([], True)
    thread.decide("approved")
    assert (thread.status, desk.paid) == (WAITING, [(50, "none")])
    thread.decide("rejected", comment="Enough.")
    assert (thread.status, desk.paid, results(thread)[1]) == ("completed", [(50, "none")], "Paid.")


def test_an_approval_that_expires_goes_back_to_the_model(server):
    server.will(uses("pay", usd=5), "Sorry.")
    thread = run((desk := Desk(approval={"expires_after": timedelta(hours=1)})).flow)
    pass_time(hours=2)
    work()
    assert (desk.paid, results(thread)) == ([], ["Nobody approved this call in time, so it did not run."])


@pytest.mark.parametrize(("answer", "told"), [("happened", "The tool ran"), ("give_up", "The outcome of")])
def test_an_unsafe_tool_goes_to_reconciliation_and_is_not_run_again(server, answer, told):
    server.will(uses("pay", usd=5), "Done.")
    thread = run((desk := Desk(approval=False, trouble=TimeoutError())).flow)
    assert (thread.status, len(server.seen)) == ("waiting_for_reconciliation", 1)
    thread.settle(answer)
    assert (thread.status, len(desk.paid), results(thread)[0].startswith(told)) == ("completed", 1, True)


def test_an_idempotent_tool_keeps_its_key_across_attempts_and_not_across_calls(server):
    server.will(uses("notify"), uses("notify"), "Done.")
    run((desk := Desk()).flow)
    assert desk.keys[0] == desk.keys[1] != desk.keys[2] == desk.keys[3]


def test_calls_that_cannot_run_or_fail_are_answered_with_the_cause(server):
    calls = [("erase", {}), ("pay", {"usd": "lots"}), ("pay", "{not json"), ("balance", {"account": "a", "job": 1})]
    server.will(Say("", calls=calls), uses("balance", account="broken"), "I give up.")
    thread = run(Desk().flow)
    causes = ["no such tool", "usd: Input should be a valid decimal", "do not fit", "job: Extra", "No such account."]
    assert [cause in result for cause, result in zip(causes, results(thread), strict=True)] == [True] * 5
    assert (thread.status, thread.requests()) == ("completed", [])


def test_one_turn_cannot_make_endless_calls(server):
    server.will(Say("", calls=[("balance", {"account": "a"})] * 12), "Done.")
    thread = run(Desk().flow)
    assert (thread.tool_calls, len(results(thread)), "at most 10" in results(thread)[-1]) == (10, 12, True)


def test_a_budget_stops_an_unsafe_tool_with_nothing_to_reconcile(server):
    server.will(uses("pay", usd=5), "Done.")
    thread = run((desk := Desk(budget=Budget(tool_calls=0))).flow)
    thread.decide("approved")
    assert (thread.status, thread.cause, desk.paid) == ("failed", "budget", [])
    raise_budget(thread.id, Budget(tool_calls=1), by=ADA, authenticated="password", reason="One is fine.")
    work()
    assert (thread.status, len(desk.paid)) == ("completed", 1)


def test_the_answer_has_its_fields_type(server, model):
    server.will(uses("balance", account="a"), "Not JSON.", '{"paid": false}')
    thread = run(Desk(model, answer=Job.verdict).flow)
    assert (thread.state["verdict"], "paid" in server.seen[0].text) == ({"paid": False}, True)


def test_mistakes_are_refused_where_they_are_written():
    @tool(version="1")
    def untyped(what):
        return what

    class Plain(State):
        answer: Replace[str]

    with pytest.raises(FlowError, match="AgentState"):
        Agent(Flow("plain", Plain), "agent", TASK, values=vars, answer=Plain.answer)
    with pytest.raises(FlowError, match="give `what` a type"):
        Agent(Flow("job", Job), "agent", TASK, values=vars, answer=Job.answer).recorded(untyped)
    with pytest.raises(FlowError, match="before `then`"):
        Desk().agent.recorded(untyped)


def test_the_test_kit_scripts_an_agents_turns():
    desk = Desk()
    asks_to_pay = Message(role="assistant", tool_calls=[ToolCall(tool="pay", arguments={"usd": "5"})])
    thread = run_flow(desk.flow, {}, script={TASK: InTurn(asks_to_pay, "Done."), "pay": "Paid."}).approve()
    assert (thread.status, thread.state.answer, thread.state.transcript[2].text) == ("completed", "Done.", "Paid.")
