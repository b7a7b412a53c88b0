"""A pydantic-ai agent that knows nothing of Vidima, and the flow that runs it."""

import os
import sys
from pathlib import Path

import pydantic_ai
from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai.mcp import MCPToolset

from vidima import END, START, Agent, AgentState, Budget, Flow, Input, Prompt, Replace


class Verdict(BaseModel):
    refunded: bool


transport = StdioTransport(sys.executable, [str(Path(__file__).with_name("bank_server.py")), os.environ["LEDGER"]])
agent = pydantic_ai.Agent(
    "openai-chat:gpt-4o-mini",
    deps_type=str,
    output_type=Verdict,
    toolsets=[MCPToolset(transport, include_instructions=True, init_timeout=120)],
)


@agent.instructions
def customer(ctx: pydantic_ai.RunContext[str]) -> str:
    return f"The customer is {ctx.deps}."


class Dispute(AgentState):
    customer: Input[str]
    answer: Replace[Verdict]


TASK = Prompt("task", "Settle the dispute.", version="1")
flow = Flow("dispute", Dispute, budget=Budget(usd="1"))
clerk = Agent(
    flow, "clerk", TASK, values=lambda s: {}, answer=Dispute.answer, pydantic_agent=agent, deps=lambda s: s.customer
)
clerk.recorded("list_payments")
clerk.non_idempotent("refund", approval={"editable": ["amount_usd"]})
flow.chain(START, clerk.start)
clerk.then(END)
