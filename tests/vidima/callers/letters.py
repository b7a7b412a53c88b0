"""A flow that streams a letter, and a model that writes in pieces."""

from collections import defaultdict

from tests.servers import wait_until
from vidima import END, START, Flow, Input, Price, Prompt, Replace, StandIn, State
from workflow.models import TextChunk

WRITE = Prompt("write", "Write to {{ to }}.", version="1")


class Letter(State):
    to: Input[str] = Input("Ada")
    text: Replace[str]


class Typist(StandIn):
    """Each reply is a list of pieces, each stored before the next. A function is called, and an exception raised."""

    def __init__(self, *replies, final=None):
        super().__init__("typist", price=Price(input="1", output="1"))
        self._replies, self._final = list(replies), final

    def complete(self, conversation):
        pieces = self._replies.pop(0)
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            if callable(piece):
                piece()
            else:
                before = TextChunk.objects.count()
                conversation.on_text(piece)
                wait_until(lambda: TextChunk.objects.count() > before, "a chunk", every=0.01)  # noqa: B023
        self._respond = lambda *_: self._final or "".join(piece for piece in pieces if isinstance(piece, str))
        return super().complete(conversation)


def letters(model, *, gated=False, after=lambda ctx: None, name="letters"):
    flow = Flow(name, Letter)

    @flow.recorded(writes=[Letter.text])
    def write(letter, ctx):
        text = ctx.ask(WRITE, {"to": letter.to}, model=model, stream=True)
        after(ctx)
        return Letter.text.set(text)

    if gated:
        review = flow.gate("review", subject=Letter.text)
        flow.chain(START, write, review)
        flow.outcomes(review, approved=END, rejected=END)
    else:
        flow.chain(START, write, END)
    return flow


def told(events):
    return [event.text or "RESET" for event in events if event.kind in ("text", "reset")]


def replies(events):
    """What a client that keeps the text of each call ends up with."""
    by_call = defaultdict(str)
    for event in events:
        if event.kind == "text":
            by_call[event.call] += event.text
        elif event.kind == "reset":
            del by_call[event.call]
    return list(by_call.values())
