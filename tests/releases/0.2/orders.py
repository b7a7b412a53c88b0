"""Flows that use what 0.2 began to store. Each release's folder keeps its own copy, which is never edited."""

from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pydantic_ai
from pydantic import BaseModel

from vidima import (
    END,
    FAIL,
    START,
    Agent,
    AgentState,
    Attachment,
    Flow,
    Input,
    Limit,
    Message,
    Patch,
    Price,
    Prompt,
    Replace,
    Risk,
    StandIn,
    State,
    ToolCall,
)

DUE = datetime(2031, 3, 30, 1, 30, tzinfo=ZoneInfo("Europe/Berlin"))


class Stock(State):
    vendor: Input[str]
    reservation: Replace[str]


stock = Flow("stock", Stock, team="buying")


@stock.idempotent()
def release(state, ctx):
    assert state.reservation.endswith(ctx.original_key)
    return Patch()


@stock.idempotent(writes=[Stock.reservation], undo=release)
def reserve(state, ctx):
    return Stock.reservation.set(f"{state.vendor} under {ctx.key}")


stock.chain(START, reserve, vet := stock.gate("vet", subject=Stock.vendor))
stock.outcomes(vet, approved=END, rejected=FAIL)


class Line(BaseModel):
    what: str
    usd: Decimal = Decimal(1)


class Order(State):
    vendor: Input[str]
    scan: Input[Attachment | None] = Input(None)
    terms: Input[str] = Input("")
    lines: Replace[list[Line]]
    due: Replace[dict[tuple[str, int], datetime]]
    reservation: Replace[str]
    receipt: Replace[str]


def orders(version):
    flow = Flow("orders", Order, version=version, team="buying")
    limits = [Limit("erp", rate=1000, per=timedelta(days=1)), Limit("vendor", at_once=1, key=lambda o: o.vendor)]

    @flow.recorded(writes=[Order.lines, Order.due], limits=limits)
    def read(order, ctx):
        lines = [Line(what="paper", usd=Decimal("2.50")), Line(what="ink"), Line(what="gold", usd=Decimal(900))]
        return Order.lines.set(lines) | Order.due.set({("net", 30): DUE})

    check = flow.call(
        "check",
        stock,
        inputs=lambda order: {"vendor": order.vendor},
        into=lambda child: Order.reservation.set(child.reservation),
        writes=[Order.reservation],
    )
    review = flow.gate(
        "review",
        subject=Order.lines,
        evidence=[Order.scan, Order.due],
        per_item=True,
        learn_risk=True,
        risk=lambda order: Risk(p_error=0.5, harm_usd=100, review_usd=1, signals={"lines": len(order.lines)}),
    )

    @flow.non_idempotent(name=f"pay_{version}", approval=review, writes=[Order.receipt], queue="erp")
    def pay(order, ctx, lines):
        assert order.due["net", 30].tzinfo == DUE.tzinfo
        size = len(order.scan.data) if order.scan else 0
        return Order.receipt.set(f"{sum(line.usd for line in lines.value)} to {order.vendor}, {size} bytes")

    flow.chain(START, read, check, review)
    flow.outcomes(review, approved=pay, rejected=FAIL)
    flow.chain(pay, END)
    flow.schedule("yearly", "0 2 1 1 *", tz="Europe/Berlin", inputs=lambda due: {"vendor": "Yearly"})
    return flow


flow = orders(2)
flow.migrate(from_version=1, nodes={"pay_1": "pay_2"})


class Question(AgentState):
    text: Input[str]
    answer: Replace[str]


class Clerk(StandIn):
    def answer(self, conversation):
        if (last := conversation.messages[-1]).role == "tool":
            return Message(role="assistant", text=last.text)
        return Message(role="assistant", tool_calls=(ToolCall(tool="credit", arguments={"usd": "12.50"}),))


def credit(usd: Decimal) -> str:
    """Add money to the account."""
    return f"Credited {usd}"


questions = Flow("questions", Question)
clerk = Agent(
    questions,
    "clerk",
    Prompt("ask", "{{ text }}", version="1"),
    values=lambda question: {"text": question.text},
    answer=Question.answer,
    model=Clerk("clerk", price=Price(input="1", output="2")),
    pydantic_agent=pydantic_ai.Agent(tools=[credit]),
)
clerk.non_idempotent("credit", approval=True)
questions.chain(START, clerk.start)
clerk.then(END)
