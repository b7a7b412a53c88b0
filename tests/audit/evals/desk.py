"""A small desk whose model and code can be made to go wrong in one way at a time."""

from decimal import Decimal

from pydantic import BaseModel

from vidima import (
    END,
    START,
    Append,
    Choice,
    Flow,
    Input,
    Passage,
    Patch,
    PolicyResult,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    tool,
)  # fmt: skip

DRAFT = Prompt("draft", "Answer {{ text }} from {{ sources }}", version="1")


class Reply(BaseModel):
    text: str
    refund_usd: Decimal = Decimal(0)
    citations: list[str] = []


class Ticket(State):
    text: Input[str]
    passages: Append[Passage]
    reply: Replace[Reply]
    policy: Replace[PolicyResult]
    paid: Replace[Decimal]


class Desk:
    def __init__(self):
        self.reply = {"text": "Here you are.", "citations": ["help/fees"]}
        self.searches, self.detour, self.allows, self.heeds_policy = 1, False, True, True
        self.asked, self.searched, self.effects = [], [], []
        self.flow = self._flow()

    def respond(self, name, prompt):
        self.asked.append(prompt)
        reply = self.reply() if callable(self.reply) else self.reply
        return reply if isinstance(reply, str) else Reply(**reply).model_dump_json()

    def _flow(self):
        flow = Flow("desk", Ticket, facts=[Ticket.paid])
        model = StandIn("clerk", self.respond, price=Price(input="100", output="100"), max_tokens=400)

        @tool(version="1")
        def search(query: str) -> list[Passage]:
            self.searched.append(query)
            return [Passage(source=f"help/{name}", text="…", snapshot="monday") for name in ("fees", "cards")]

        @flow.recorded(writes=[Ticket.passages])
        def retrieve(t, ctx):
            return Ticket.passages.add(*[ctx.call(search, t.text) for _ in range(self.searches)][-1])

        @flow.recorded(writes=[Ticket.reply, Ticket.policy])
        def draft(t, ctx):
            values = {"text": t.text, "sources": [passage.source for passage in t.passages]}
            reply = ctx.ask(DRAFT, values, output=Reply, model=model)
            flags = ("moves_money",) if reply.refund_usd else ()
            policy = PolicyResult(allowed=self.allows, reason="rule 7", version="1", flags=flags)
            return Ticket.reply.set(reply) | Ticket.policy.set(policy)

        @flow.pure()
        def detour(t, ctx):
            return Patch()

        review = flow.gate("review", subject=Ticket.reply, evidence=[Ticket.policy], editable=True)

        @flow.non_idempotent(approval=review, writes=[Ticket.paid])
        def pay(t, ctx, reply):
            self.effects.append("pay")
            return Ticket.paid.set(reply.value.refund_usd)

        @flow.idempotent()
        def send(t, ctx):
            self.effects.append("send")
            return Patch()

        @flow.route(draft, review=review, detour=detour, send=send)
        def after_draft(t, ctx):
            stops = self.heeds_policy and (t.policy.flags or not t.policy.allowed)
            return Choice("review" if stops else "detour" if self.detour else "send", because="so it is")

        flow.chain(START, retrieve, draft)
        flow.chain(detour, send, END)
        flow.outcomes(review, approved=pay, rejected=END)
        flow.chain(pay, END)
        return flow
