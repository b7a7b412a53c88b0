"""An agent's calls after a retry, a fork, or an admin's giving up."""

from typing import Annotated

import pydantic_ai
import pytest
from pydantic import AfterValidator

from vidima import END, START, Agent, AgentState, Flow, Message, Prompt, Replace, Risk, ToolCall, tool
from vidima.testing import REAL, InTurn, run_flow

TASK = Prompt("task", "Help.", version="1")
GATE = "clerk.refund.approval"


class Case(AgentState):
    answer: Replace[str]


def asks(amount):
    return Message(role="assistant", tool_calls=[ToolCall(tool="refund", arguments={"amount": amount})])


def script(*replies):
    return {TASK: InTurn(*replies), "refund": REAL}


def last_step(thread, node):
    return max(step.number for step in thread.steps if step.node == node)


def in_cents(**approval):
    flow, paid = Flow("cents", Case), []

    @tool(version="1")
    def refund(amount: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]) -> str:
        """Refund this many dollars."""
        paid.append(amount)
        return "Paid."

    clerk = Agent(flow, "clerk", TASK, answer=Case.answer)
    clerk.non_idempotent(refund, approval={"editable": True, **approval})
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow, paid


@pytest.mark.parametrize("is_edited", [False, True])
def test_in_a_fork_the_tool_gets_what_was_shown_and_no_validator_runs_again(is_edited):
    flow, paid = in_cents(auto_approve_low_risk=True, risk=lambda case: Risk(p_error=0.5, harm_usd=9, review_usd=1))
    source = run_flow(flow, script=script(asks(5), "Done."))
    if is_edited:
        source.edit({"amount": 4})
    fork = source.cancel().fork(last_step(source, GATE), script=script("Done.")).approve()
    assert (paid, "A reviewer changed" in fork.state.transcript[-2].text) == ([400 if is_edited else 500], is_edited)


def test_a_fork_from_the_report_of_a_rejected_call_starts_at_its_gate():
    source = run_flow(in_cents()[0], script=script(asks(5), "Done.")).reject("Fraud.")
    assert source.fork(last_step(source, "clerk.report"), script=script("Done.")).path == [GATE]


def unclassed_above_100(*, version=1, is_classed=True):
    agent, paid = pydantic_ai.Agent(), []

    @agent.tool
    def refund(ctx: pydantic_ai.RunContext[None], amount: int) -> str:
        if amount > 100 and not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        paid.append(amount)
        if amount > 100:
            raise TimeoutError
        return "Paid."

    flow = Flow("either", Case, version=version)
    clerk = Agent(flow, "clerk", TASK, answer=Case.answer, pydantic_agent=agent)
    if is_classed:
        clerk.non_idempotent("refund")
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow, paid


def test_giving_up_on_an_unclassed_call_makes_the_classed_tool_wait_too():
    flow, paid = unclassed_above_100()
    thread = run_flow(flow, script=script(asks(150), asks(75), "Done.")).approve().reconcile("give_up")
    assert (thread.path[-1], paid) == (GATE, [150])


def test_a_fork_is_held_at_a_tool_that_its_source_ran_unclassed():
    source = run_flow(unclassed_above_100(is_classed=False)[0], script=script(asks(50), "Done.")).approve()
    second, paid = unclassed_above_100(version=2)
    fork = source.fork(1, flow=second, script=script(asks(50), "Done."))
    assert (fork.status, paid) == ("waiting_for_reconciliation", [])
