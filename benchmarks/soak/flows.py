"""The soak's flows. Their effects go to the ledger, and their model is the soak's provider."""

import hashlib
import os
import time
from datetime import timedelta

import pydantic_ai
from pydantic import BaseModel

from benchmarks.soak import hooks
from benchmarks.soak.ledger import ALLOWANCES, BUSY_SECONDS, Ledger
from benchmarks.soak.plan import FEE_CENTS
from vidima import (
    END,
    FAIL,
    START,
    Agent,
    AgentState,
    Attachment,
    Context,
    Flow,
    Input,
    Limit,
    Model,
    Patch,
    Price,
    Prompt,
    Replace,
    State,
    tool,
)
from workflow.config import config

ATTEMPTS = 20  # so that no thread fails just by being unlucky three times
LEDGER = Ledger(config().home / "ledger.jsonl")


def rate(name):
    return Limit(name, rate=ALLOWANCES[name].size, per=timedelta(seconds=ALLOWANCES[name].seconds))


BANK = rate("bank")
VENDOR = Limit("vendor", at_once=ALLOWANCES["vendor"].size, key=lambda state: state.vendor)


def send(kind, number, ctx, **values):
    """Takes time before the request too, so that faults land on both sides of it."""
    time.sleep(BUSY_SECONDS / 2)
    details = {"key": ctx.key, "original_key": ctx.original_key, "claimed_at": hooks.claimed_at()}
    LEDGER.write(kind, order=number, values=values, **details)
    time.sleep(BUSY_SECONDS)
    return Patch()


def find(state, ctx):
    return Patch() if LEDGER.has(ctx.key) else None


class Payment(BaseModel):
    vendor: str
    cents: int


class Order(State):
    number: Input[int]
    vendor: Input[str]
    cents: Input[int]


class Purchase(Order):
    payment: Replace[Payment]


@tool(version="1")
def quote(cents: int) -> int:
    return cents


def add_price(flow):
    @flow.recorded(writes=[Purchase.payment], attempts=ATTEMPTS)
    def price(order, ctx):
        return Purchase.payment.set(Payment(vendor=order.vendor, cents=ctx.call(quote, order.cents)))

    return price


def add_review_and_payment(flow, *, name="pay", rejected=END):
    review = flow.gate("review", subject=Purchase.payment, editable=["cents"], allow_api=True)

    @flow.non_idempotent(name=name, approval=review, probe=find, limits=[BANK, VENDOR])
    def pay(order, ctx, approved):
        return send("pay", order.number, ctx, **approved.value.model_dump())

    flow.outcomes(review, approved=pay, rejected=rejected)
    flow.chain(pay, END)
    return review


# A notice: an idempotent effect, with no gate.

notice = Flow("notice", Purchase)


@notice.idempotent(attempts=ATTEMPTS)
def mail(order, ctx):
    return send("mail", order.number, ctx, cents=order.payment.cents)


notice.chain(START, add_price(notice), mail, END)

# A payment: a gate, and an effect with two limits and a probe.

payment = Flow("payment", Purchase)
payment.chain(START, add_price(payment), add_review_and_payment(payment))

# A contract: a move renames its effect, and changes what waits for approval.

contract, new_contract = Flow("contract", Purchase), Flow("contract", Purchase, version=2)
contract.chain(START, add_price(contract), add_review_and_payment(contract))
new_contract.chain(START, add_price(new_contract), add_review_and_payment(new_contract, name="pay_with_fee"))


def add_fee(old):
    return {"payment": old["payment"] | {"cents": old["payment"]["cents"] + FEE_CENTS}}


new_contract.migrate(from_version=1, nodes={"pay": "pay_with_fee"}, state=add_fee)

# An invoice: a file, a decision on each line, and an effect that has no probe.


class Line(BaseModel):
    cents: int


class Invoice(Order):
    scan: Input[Attachment]
    lines: Replace[list[Line]]


invoice = Flow("invoice", Invoice)
check_lines = invoice.gate("review", subject=Invoice.lines, per_item=True, editable=["*.cents"], allow_api=True)


@invoice.pure(writes=[Invoice.lines], attempts=ATTEMPTS)
def read(order, ctx):
    return Invoice.lines.set([Line(cents=int(word)) for word in order.scan.data.partition(b"\n")[0].split()])


@invoice.non_idempotent(approval=check_lines)
def post(order, ctx, approved):
    sha256 = hashlib.sha256(order.scan.data).hexdigest()
    return send("post", order.number, ctx, sha256=sha256, lines=[line.cents for line in approved.value])


invoice.chain(START, read, check_lines)
invoice.outcomes(check_lines, approved=post, rejected=END)
invoice.chain(post, END)

# A trip: a reservation and a map of children, which are undone if it is rejected or cancelled.


class Stay(State):
    number: Input[int]
    vendor: Input[str]
    night: Input[int]


stay = Flow("stay", Stay)


@stay.non_idempotent(limits=[VENDOR])
def unbook(order, ctx):
    return send("unbook", order.number, ctx, vendor=order.vendor, night=order.night)


@stay.non_idempotent(undo=unbook, probe=find, limits=[VENDOR])
def book(order, ctx):
    return send("book", order.number, ctx, vendor=order.vendor, night=order.night)


stay.chain(START, book, END)


class Trip(Purchase):
    nights: Input[tuple[int, ...]] = Input((1, 2))


trip = Flow("trip", Trip)


@trip.idempotent(attempts=ATTEMPTS)
def release(order, ctx):
    return send("release", order.number, ctx, cents=order.cents)


@trip.idempotent(undo=release, attempts=ATTEMPTS)
def reserve(order, ctx):
    return send("reserve", order.number, ctx, cents=order.cents)


def night_of(order, ctx):
    return {"number": order.number, "vendor": order.vendor, "night": ctx.item(Trip.nights)}


hotel, total = trip.call("hotel", stay, inputs=night_of), add_price(trip)
trip.chain(START, reserve)
trip.map(reserve, over=Trip.nights, to=hotel, join=total)
trip.chain(hotel, total, add_review_and_payment(trip, rejected=FAIL))

# A refund and a dispute: Vidima's agent and a pydantic-ai agent, whose tool pays once a person has approved the call.


class NotedModel(Model):
    def complete(self, conversation):
        LEDGER.write("ask", claimed_at=hooks.claimed_at())
        return super().complete(conversation)


class Claim(AgentState):
    number: Input[int]
    vendor: Input[str]
    cents: Input[int]
    answer: Replace[str]


MODEL = NotedModel(
    "soak", base_url=os.environ["SOAK_PROVIDER_URL"], price=Price(input="1", output="2"), limits=[rate("provider")]
)
TASK = Prompt("task", "Pay back {{ cents }}", version="1")


@tool(version="1")
def pay_back(cents: int, claim: Claim, ctx: Context) -> str:
    """Pay the vendor."""
    send("pay", claim.number, ctx, vendor=claim.vendor, cents=cents)
    return "Paid."


assistant = pydantic_ai.Agent()


@assistant.tool(name="pay_back")
def pay_back_for_assistant(ctx: pydantic_ai.RunContext, cents: int) -> str:
    """Pay the vendor."""
    number, vendor = ctx.deps
    send("pay", number, ctx.metadata["vidima"], vendor=vendor, cents=cents)
    return "Paid."


def agent_flow(name, effect, **options):
    flow = Flow(name, Claim)
    options |= {"values": lambda claim: {"cents": claim.cents}, "answer": Claim.answer}
    clerk = Agent(flow, "clerk", TASK, model=MODEL, attempts=ATTEMPTS, **options)
    clerk.non_idempotent(effect, approval={"editable": ["cents"], "allow_api": True}, limits=[BANK, VENDOR])
    flow.chain(START, clerk.start)
    clerk.then(END)
    return flow


refund = agent_flow("refund", pay_back)
dispute = agent_flow("dispute", "pay_back", pydantic_agent=assistant, deps=lambda claim: (claim.number, claim.vendor))
