"""A flow whose cost and path each thread's inputs decide: draft a letter, perhaps have it signed, send it."""

from decimal import Decimal

import pytest

from tests.harness import pass_time, run, start, work
from vidima import END, START, BadReply, Choice, Flow, Input, Patch, Price, Prompt, Replace, State
from workflow.calls.models import StandIn

DRAFT = Prompt("draft", "Write about {{ text }}", version="3")
PRICES = {"small": Price(input="0.37", output="1.13"), "large": Price(input="11", output="33"), "odd": None}


class Letter(State):
    text: Input[str] = Input("a late parcel")
    rounds: Input[int] = Input(1)
    model: Input[str] = Input("small")
    bad_replies: Input[int] = Input(0)
    needs_signing: Input[bool] = Input(False)
    owed_usd: Input[Decimal] = Input(Decimal(0))
    body: Replace[str]
    drafts: Replace[int]


class Death(KeyboardInterrupt):
    """A worker's, in the middle of a call."""


class Letters:
    def __init__(self, name="letters", **gate_options):
        self.during_call = []  # each runs inside one call
        self.flow = flow = Flow(name, Letter, facts=[Letter.text, Letter.owed_usd])

        @flow.recorded(writes=[Letter.body, Letter.drafts], max_visits=100)
        def draft(letter, ctx):
            model = StandIn(letter.model, self._respond, price=PRICES[letter.model])
            body = ctx.ask(DRAFT, {"text": letter.text}, model=model)
            if ctx.attempt <= letter.bad_replies:
                raise BadReply(f"Useless: {body}")
            return Letter.body.set(body) | Letter.drafts.set(ctx.visit)

        gate = flow.gate("sign", subject=Letter.body, evidence=[Letter.drafts], **gate_options)

        @flow.idempotent(approval=gate)
        def send(letter, ctx, body):
            return Patch()

        @flow.route(draft, again=draft, review=gate, done=END)
        def after_draft(letter, ctx):
            if letter.drafts < letter.rounds:
                return Choice("again", because=f"draft {letter.drafts} about {letter.text} is weak")
            return Choice("review" if letter.needs_signing else "done", because=f"{letter.text} is covered")

        flow.chain(START, draft)
        flow.outcomes(gate, approved=send, rejected=END)
        flow.chain(send, END)

    def _respond(self, _, prompt):
        if self.during_call:
            self.during_call.pop()()
        return f"Dear reader: {prompt[:60]}"

    def run(self, **values):
        return run(self.flow, **values)

    def run_with_a_lost_call(self, **values):
        def die():
            raise Death

        thread = start(self.flow, **values)
        self.during_call.append(die)
        with pytest.raises(Death):
            thread.claim(self.flow).perform()
        pass_time(minutes=5)
        work()
        return thread
