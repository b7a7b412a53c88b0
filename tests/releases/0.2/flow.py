"""The flow of a release's stored threads. Each release's folder keeps its own copy, which is never edited."""

from decimal import Decimal

from pydantic import BaseModel

from vidima import (
    END,
    START,
    Append,
    Approved,
    Budget,
    Choice,
    Context,
    Flow,
    Input,
    Passage,
    Patch,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    Sum,
    tool,
)


class Refund(BaseModel):
    usd: Decimal


class Claim(State):
    text: Input[str]
    topics: Input[list[str]] = Input(["cards", "fees"])
    bank_hangs_up: Input[bool] = Input(False)
    passages: Append[Passage]
    searches: Sum[int]
    refund: Replace[Refund]
    receipt: Replace[str]


flow = Flow("claims", Claim, budget=Budget(usd="1"), facts=[Claim.receipt])
MODEL = StandIn("fixed", lambda name, text: '{"usd": "45.50"}', price=Price(input="1", output="2"))
PROPOSE = Prompt("propose", "How much is owed? {{ text }}", version="1")


@tool(version="1", price="0.001")
def search(topic: str) -> Passage:
    return Passage(source=f"help/{topic}", text=f"About {topic}.")


@flow.recorded(writes=[Claim.passages, Claim.searches])
def look_up(claim: Claim, ctx: Context) -> Patch:
    return Claim.passages.add(ctx.call(search, ctx.item(Claim.topics))) | Claim.searches.add(1)


@flow.recorded(writes=[Claim.refund])
def propose(claim: Claim, ctx: Context) -> Patch:
    return Claim.refund.set(ctx.ask(PROPOSE, {"text": claim.text}, output=Refund, model=MODEL))


review = flow.gate("review", subject=Claim.refund, evidence=[Claim.passages])


@flow.non_idempotent(approval=review, writes=[Claim.receipt])
def pay(claim: Claim, ctx: Context, refund: Approved[Refund]) -> Patch:
    if claim.bank_hangs_up and ctx.attempt == 1:
        raise ConnectionError("The bank hung up.")
    return Claim.receipt.set(f"{refund.value.usd} for {refund.by[0]}, under {ctx.key}")


@flow.route(propose, owed=review, nothing=END)
def is_anything_owed(claim: Claim, ctx: Context) -> Choice:
    return Choice("owed" if claim.refund.usd else "nothing", because=f"{claim.refund.usd} dollars are owed")


flow.map(START, over=Claim.topics, to=look_up, join=propose)
flow.chain(look_up, propose)
flow.outcomes(review, approved=pay, rejected=END)
flow.chain(pay, END)
