"""Orchestrator and workers: the model decides how many parts the job has, up to a limit that the flow sets."""

from pydantic import BaseModel, Field

from vidima import END, START, Append, Budget, Context, Flow, Input, Patch, Prompt, Replace, State

PLAN = Prompt("plan", "Split this question into at most five smaller ones: {{ question }}", version="1")
ANSWER = Prompt("answer", "Answer in a few sentences: {{ part }}", version="1")
MERGE = Prompt("merge", "Answer from these notes: {{ question }}\n\n{{ notes | join('\n\n') }}", version="1")


class Plan(BaseModel):
    parts: list[str] = Field(min_length=1, max_length=5)


class Inquiry(State):
    question: Input[str]
    parts: Replace[list[str]]
    notes: Append[str]
    answer: Replace[str]


flow = Flow("orchestrator", Inquiry, budget=Budget(tokens=50_000))


@flow.recorded(writes=[Inquiry.parts])
def plan(inquiry: Inquiry, ctx: Context) -> Patch:
    return Inquiry.parts.set(ctx.ask(PLAN, {"question": inquiry.question}, output=Plan).parts)


@flow.recorded(writes=[Inquiry.notes], reads=[Inquiry.parts])
def answer_part(inquiry: Inquiry, ctx: Context) -> Patch:
    return Inquiry.notes.add(ctx.ask(ANSWER, {"part": ctx.item(Inquiry.parts)}))


@flow.recorded(writes=[Inquiry.answer])
def merge(inquiry: Inquiry, ctx: Context) -> Patch:
    return Inquiry.answer.set(ctx.ask(MERGE, {"question": inquiry.question, "notes": inquiry.notes}))


flow.chain(START, plan)
flow.map(plan, over=Inquiry.parts, to=answer_part, join=merge, at_once=3)
flow.chain(answer_part, merge, END)
