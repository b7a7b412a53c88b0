"""A chain with checks: code looks at each answer before the next call builds on it."""

from vidima import END, FAIL, START, BadReply, Choice, Context, Flow, Input, Patch, Prompt, Replace, State

OUTLINE = Prompt("outline", "List the main points of a short note on this subject: {{ subject }}", version="1")
WRITE = Prompt("write", "Write a short note that makes these points.\n- {{ points | join('\n- ') }}", version="1")
MAX_WORDS = 200


class Note(State):
    subject: Input[str]
    points: Replace[list[str]]
    text: Replace[str]


flow = Flow("chain", Note)


@flow.recorded(writes=[Note.points])
def outline(note: Note, ctx: Context) -> Patch:
    return Note.points.set(ctx.ask(OUTLINE, {"subject": note.subject}, output=list[str]))


@flow.recorded(writes=[Note.text])
def write(note: Note, ctx: Context) -> Patch:
    text = ctx.ask(WRITE, {"points": note.points})
    if len(text.split()) > MAX_WORDS:
        raise BadReply(f"The note is over {MAX_WORDS} words.")  # a check that asks again
    return Note.text.set(text)


@flow.route(outline, enough=write, too_thin=FAIL)
def check_outline(note: Note, ctx: Context) -> Choice:  # a check that stops the chain
    count = len(set(note.points))
    return Choice("enough" if count >= 2 else "too_thin", because=f"The outline has {count} of the 2 points it needs.")


flow.chain(START, outline)
flow.chain(write, END)
