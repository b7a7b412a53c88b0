"""A flow that leaves a row in every audited table, and passes its text through every kind of content."""

from decimal import Decimal

import vidima
from audit.events import Signer
from tests.harness import ADA, BEN, pass_time, run, work
from vidima import END, START, Append, Choice, Flow, Input, Patch, Price, Prompt, Replace, StandIn, State

ADMIN = Signer(ADA, "admin", "password")
DRAFT = Prompt("draft", "Answer {{ text }}. {{ feedback }}", version="1")
ECHO = StandIn("echo", lambda name, prompt: f"Dear customer: {prompt}", price=Price(input="1", output="2"))


class Ticket(State):
    text: Input[str]
    reply: Replace[str]
    amount: Replace[Decimal]
    feedback: Append[str]
    receipts: Append[str]


@vidima.tool(version="1")
def owed(text: str) -> Decimal:
    return Decimal(40)


tickets = Flow("tickets", Ticket, facts=[Ticket.reply])


@tickets.recorded(writes=[Ticket.reply, Ticket.amount], max_visits=3)
def draft(ticket, ctx):
    reply = ctx.ask(DRAFT, {"text": ticket.text, "feedback": ticket.feedback}, model=ECHO)
    amount = ctx.call(owed, ticket.text)
    if ctx.attempt == ctx.visit == 1:
        raise ValueError(f"cannot read {ticket.text}")
    return Ticket.reply.set(reply) | Ticket.amount.set(amount)


review = tickets.gate("review", subject=Ticket.reply, evidence=[Ticket.amount], feedback=Ticket.feedback, quorum=2)
receipt = tickets.wait("receipt", into=Ticket.receipts)


@tickets.non_idempotent(approval=review)
def send(ticket, ctx, reply):
    return Patch()


@tickets.route(receipt, done=END)
def after_receipt(ticket, ctx):
    return Choice("done", because=f"{ticket.text} is answered")


tickets.chain(START, draft, review)
tickets.outcomes(review, approved=send, rejected=END, changes=draft)
tickets.chain(send, receipt)


def waiting(text="my card is lost"):
    return run(tickets, text=text)


def finished(text="my card is lost"):
    thread = _approved(text)
    work()
    return _acknowledged(thread, text)


def reconciled(text="my card is lost"):
    """Its worker goes silent while sending, and reports success after an admin has had it sent again."""
    thread = _approved(text)
    stalled = thread.claim(tickets).perform()
    pass_time(minutes=5)
    thread.settle("run_again", reason=f"nothing sent for {text}", acknowledged=True)
    stalled.commit()
    return _acknowledged(thread, text)


def _approved(text):
    thread = waiting(text)
    thread.decide("changes", comment=f"say more of {text}")
    thread.decide(by=ADA, comment=f"fine for {text}")
    thread.answer("approved", by=BEN)
    return thread


def _acknowledged(thread, text):
    vidima.send(str(thread.id), "receipt", f"receipt for {text}")
    work()
    assert thread.status == "completed"
    return thread
