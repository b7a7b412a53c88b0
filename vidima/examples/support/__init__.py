"""A bank's support desk, which answers a ticket from the help centre.

A plain answer is sent at once. A refund, or a reply that the policy flags, waits for a reviewer.
"""

from decimal import Decimal

from vidima import END, START, Approved, BadReply, Budget, Choice, Context, Flow, Model, Patch, Risk
from vidima.examples.services import client as services

from . import policy
from .help_centre import knowledge_search
from .prompts import CLASSIFY, DRAFT
from .stand_in import STAND_IN
from .state import Classification, Reply, Ticket

flow = Flow("support", Ticket, budget=Budget(usd="0.25"), facts=[Ticket.intent, Ticket.refunded_usd])


def model() -> Model:
    return Model() if Model.configured() else STAND_IN


@flow.recorded(writes=[Ticket.intent])
def classify_intent(t: Ticket, ctx: Context) -> Patch:
    answer = ctx.ask(CLASSIFY, {"message": t.text}, output=Classification, model=model())
    return Ticket.intent.set(answer.intent)


@flow.recorded(writes=[Ticket.passages])
def retrieve_context(t: Ticket, ctx: Context) -> Patch:
    return Ticket.passages.add(*ctx.call(knowledge_search, t.text))


@flow.recorded(writes=[Ticket.reply, Ticket.drafts], max_visits=3)
def draft_answer(t: Ticket, ctx: Context) -> Patch:
    previous, verdict = (t.reply, t.policy) if ctx.visit > 1 else (None, None)
    values = {
        "message": t.text,
        "passages": t.passages,
        "feedback": t.feedback,
        "previous": previous,
        "policy": verdict,
    }
    reply = ctx.ask(DRAFT, values, output=Reply, model=model())
    if not reply.text.strip():
        raise BadReply("The draft is blank.")
    return Ticket.reply.set(reply) | Ticket.drafts.add(1)


@flow.pure(writes=[Ticket.reply, Ticket.policy])
def quote_article(t: Ticket, ctx: Context) -> Patch:
    """The cheap way to a reply: the help centre's own words, with no model. A draft that was paid for is kept."""
    if t.drafts:
        return Patch()
    best = t.passages[:1]
    body = f"This is what our help centre says:\n\n{best[0].text}" if best else "Could you tell us a little more?"
    reply = Reply(text=f"Hello,\n\n{body}\n\nFernhollow Support", citations=tuple(each.source for each in best))
    return Ticket.reply.set(reply) | Ticket.policy.set(policy.check(policy.Case(t.text, t.intent, t.passages, reply)))


@flow.pure(writes=[Ticket.policy], reads=[Ticket.text, Ticket.intent, Ticket.passages, Ticket.reply])
def policy_check(t: Ticket, ctx: Context) -> Patch:
    return Ticket.policy.set(policy.check(policy.Case(t.text, t.intent, t.passages, t.reply)))


def risk(t: Ticket) -> Risk:
    """Rough figures, to rank the queue. A wrong answer costs a second contact; about fraud or loss, far more."""
    wrong_answer_usd = Decimal(250 if "fraud_or_loss" in t.policy.flags else 10)
    p_error = 0.6 if not t.policy.allowed else 0.4 if "weak_retrieval" in t.policy.flags else 0.1
    return Risk(p_error=p_error, harm_usd=wrong_answer_usd + t.reply.refund_usd, review_usd="1.50")


human_review = flow.gate(
    "human_review",
    subject=Ticket.reply,
    evidence=[Ticket.text, Ticket.passages, Ticket.policy],
    feedback=Ticket.feedback,
    editable=True,
    recheck=policy_check,
    risk=risk,
)


def find_refund(t: Ticket, ctx: Context) -> Patch | None:
    """After a crash, the ledger can show that the refund was paid. With nothing to pay, there is nothing in doubt."""
    if not t.reply.refund_usd:
        return Patch()
    paid = services.amount_paid(reference=ctx.key)
    return Ticket.refunded_usd.set(paid) if paid else None


@flow.non_idempotent(approval=human_review, writes=[Ticket.refunded_usd], probe=find_refund)
def refund(t: Ticket, ctx: Context, reply: Approved[Reply]) -> Patch:
    """Pay the refund, if the reply has one."""
    if not reply.value.refund_usd:
        return Patch()
    services.pay(reply.value.refund_usd, ticket=ctx.thread_id, reference=ctx.key)
    return Ticket.refunded_usd.set(reply.value.refund_usd)


@flow.idempotent(approval=human_review, attempts=5)
def send_approved(t: Ticket, ctx: Context, reply: Approved[Reply]) -> Patch:
    """Mail the approved reply to the customer."""
    services.send_mail(reply.value.text, ticket=ctx.thread_id, key=ctx.key)
    return Patch()


@flow.idempotent(attempts=5)
def send_reply(t: Ticket, ctx: Context) -> Patch:
    """Mail a reply that needed no review."""
    services.send_mail(t.reply.text, ticket=ctx.thread_id, key=ctx.key)
    return Patch()


@flow.route(policy_check, redraft=draft_answer, review=human_review, send=send_reply)
def after_policy(t: Ticket, ctx: Context) -> Choice:
    if policy.rewording_can_help(t.policy):
        return Choice("redraft", because=t.policy.reason)
    if t.policy.flags or t.reply.refund_usd:
        return Choice("review", because=t.policy.reason)
    if t.feedback:
        return Choice("review", because="A reviewer asked for this draft, so it goes back for review.")
    return Choice("send", because="The reply is within policy, and no money moves.")


flow.chain(START, classify_intent, retrieve_context, draft_answer, policy_check)
flow.outcomes(human_review, approved=refund, changes=draft_answer, rejected=END)
flow.chain(refund, send_approved, END)
flow.chain(send_reply, END)
# After three drafts in a row that break the rules, a person gets the last one, and can edit it.
flow.fallback(draft_answer, visits=human_review)
# With too little left for a draft, the reply quotes an article, and a person checks that it fits.
flow.fallback(draft_answer, budget=quote_article)
flow.chain(quote_article, human_review)
