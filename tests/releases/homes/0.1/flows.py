"""The flows of the stored homes, as written for 0.1. Each effect appends a line to `ledger.txt` in the home."""

import os
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from vidima import (
    END,
    FAIL,
    START,
    Agent,
    AgentState,
    Append,
    Approved,
    Attachment,
    Budget,
    Choice,
    Context,
    Conversation,
    Fatal,
    Flow,
    Input,
    Local,
    Message,
    Passage,
    Patch,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    Sum,
    ToolCall,
    TryLater,
    tool,
)

PRICE = Price(input="1", output="2")
RECEIPT = b"%PDF-1.4\n% A receipt for 45.50.\n%%EOF\n"


def act(ctx: Context, what: str, *, once: bool = False) -> str:
    """With `once`, the service acts once for each key."""
    ledger, line = Path(os.environ["VIDIMA_HOME"], "ledger.txt"), f"{ctx.thread_id}\t{ctx.key}\t{what}\n"
    if not (once and ledger.exists() and line in ledger.read_text()):
        with ledger.open("a") as file:
            file.write(line)
    return what


class Refund(BaseModel):
    usd: Decimal


class Claim(State):
    text: Input[str]
    topics: Input[list[str]] = Input(["cards", "fees", "limits"])
    quorum: Input[int] = Input(1)
    trouble: Input[str] = Input("")
    passages: Append[Passage]
    searches: Sum[int]
    refund: Replace[Refund]
    receipt: Replace[str]


refunds = Flow("refunds", Claim, budget=Budget(usd="1"), facts=[Claim.receipt])
PROPOSER = StandIn("proposer", lambda name, text: '{"usd": "45.50"}', price=PRICE)
PROPOSE = Prompt("propose", "How much is owed? {{ text }}", version="1", system="You work at a bank.")


@tool(version="1", price="0.001")
def search(topic: str) -> Passage:
    return Passage(source=f"help/{topic}", text=f"About {topic}.")


@refunds.recorded(writes=[Claim.passages, Claim.searches])
def look_up(claim: Claim, ctx: Context) -> Patch:
    return Claim.passages.add(ctx.call(search, ctx.item(Claim.topics))) | Claim.searches.add(1)


@refunds.recorded(writes=[Claim.refund])
def propose(claim: Claim, ctx: Context) -> Patch:
    if ctx.attempt == 1 and claim.trouble == "busy":
        raise TryLater("The model is busy.", seconds=60)
    if ctx.attempt == 1 and claim.trouble == "fatal":
        raise Fatal("The account is locked.")
    files = [Attachment.of(RECEIPT, "application/pdf", max_tokens=1000)]
    return Claim.refund.set(ctx.ask(PROPOSE, {"text": claim.text}, output=Refund, model=PROPOSER, attachments=files))


review = refunds.gate(
    "review", subject=Claim.refund, evidence=[Claim.passages], quorum=lambda claim: claim.quorum, editable=True
)


@refunds.route(propose, genuine=review, fraud=FAIL)
def is_genuine(claim: Claim, ctx: Context) -> Choice:
    return Choice("fraud" if claim.trouble == "fraud" else "genuine", because=f"{claim.searches} articles were read")


@refunds.non_idempotent(approval=review, writes=[Claim.receipt])
def pay(claim: Claim, ctx: Context, refund: Approved[Refund]) -> Patch:
    if ctx.attempt == 1 and claim.trouble == "hangs up":
        raise ConnectionError("The bank hung up.")
    return Claim.receipt.set(act(ctx, f"pay {refund.value.usd}"))


@refunds.idempotent()
def notify(claim: Claim, ctx: Context) -> Patch:
    act(ctx, "notify", once=True)
    return Patch()


refunds.map(START, over=Claim.topics, to=look_up, join=propose, at_once=2)
refunds.chain(look_up, propose)
refunds.outcomes(review, approved=pay, rejected=END)
refunds.chain(pay, notify, END)


class Order(State):
    prices: Input[list[Decimal]] = Input([Decimal("1.10"), Decimal("2.20"), Decimal("3.30")])
    line: Local[Refund]
    paid: Append[str]


orders = Flow("orders", Order)
check_line = orders.gate("check_line", subject=Order.line)


@orders.pure(writes=[Order.line])
def quote(order: Order, ctx: Context) -> Patch:
    return Order.line.set(Refund(usd=ctx.item(Order.prices)))


@orders.non_idempotent(approval=check_line, writes=[Order.paid])
def pay_line(order: Order, ctx: Context, line: Approved[Refund]) -> Patch:
    return Order.paid.add(act(ctx, f"pay {line.value.usd}"))


@orders.non_idempotent()
def close_order(order: Order, ctx: Context) -> Patch:
    act(ctx, f"close after {', '.join(order.paid)}")
    return Patch()


orders.map(START, over=Order.prices, to=quote, join=close_order, at_once=2)
orders.chain(quote, check_line)
orders.outcomes(check_line, approved=pay_line, rejected=close_order)
orders.chain(pay_line, close_order, END)


class Account(State):
    limit: Input[Decimal] = Input(Decimal("500.00"))
    name: Replace[str]
    documents: Append[str]
    deposits: Append[Decimal]


accounts = Flow("accounts", Account)
credit = accounts.gate("credit", subject=Account.limit)
document = accounts.wait("document", into=Account.documents)
deposit = accounts.wait("deposit", into=Account.deposits)


@accounts.pure(writes=[Account.name])
def identify(account: Account, ctx: Context) -> Patch:
    return Account.name.set("Zoë")


@accounts.non_idempotent()
def open_account(account: Account, ctx: Context) -> Patch:
    act(ctx, f"open for {account.name} with {account.documents[0]} and {account.deposits[0]}")
    return Patch()


accounts.fork(START, to=[identify, credit, document], join=deposit)
accounts.chain(identify, deposit)
accounts.chain(document, deposit)
accounts.outcomes(credit, approved=deposit, rejected=FAIL)
accounts.chain(deposit, open_account, END)


class Dispute(AgentState):
    text: Input[str]
    answer: Replace[str]


class Clerk(StandIn):
    def answer(self, conversation: Conversation) -> Message:
        results = [message.text for message in conversation.messages if message.role == "tool"]
        calls = [("search", {"topic": "cards"}), ("search", {"topic": "fees"}), ("repay", {"usd": "12.50"})]
        if len(results) == len(calls):
            return Message(role="assistant", text=f"Done after {len(conversation.messages)} messages: {results[-1]}")
        name, arguments = calls[len(results)]
        return Message(role="assistant", text="One moment.", tool_calls=(ToolCall(tool=name, arguments=arguments),))


@tool(version="1")
def repay(usd: Decimal, ctx: Context) -> str:
    """Pay back a payment."""
    return act(ctx, f"repay {usd}")


disputes = Flow("disputes", Dispute, budget=Budget(usd="1"))
TASK = Prompt("task", "Settle this: {{ text }}", version="1", system="You work at a bank.")
clerk = Agent(
    disputes, "clerk", TASK, values=lambda d: {"text": d.text}, answer=Dispute.answer, model=Clerk("clerk", price=PRICE)
)
clerk.recorded(search)
clerk.non_idempotent(repay, approval=True)
disputes.chain(START, clerk.start)
clerk.then(END)
