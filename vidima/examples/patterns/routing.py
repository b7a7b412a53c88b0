"""Routing: a recorded node writes the model's choice, and the route reads it."""

from typing import Literal

from pydantic import BaseModel

from vidima import END, START, Choice, Context, Flow, Input, Patch, Prompt, Replace, State

SORT = Prompt("sort", "Is this message about billing or technical? Say why.\n\n{{ text }}", version="1")
BILLING = Prompt("billing", "{{ text }}", system="You explain invoices. You never promise money.", version="1")
TECHNICAL = Prompt("technical", "{{ text }}", system="You fix faults, in numbered steps.", version="1")


class Sorting(BaseModel):
    reason: str
    desk: Literal["billing", "technical"]


class Request(State):
    text: Input[str]
    sorting: Replace[Sorting]
    answer: Replace[str]


flow = Flow("routing", Request)


@flow.recorded(writes=[Request.sorting])
def sort(request: Request, ctx: Context) -> Patch:
    return Request.sorting.set(ctx.ask(SORT, {"text": request.text}, output=Sorting))


@flow.recorded(writes=[Request.answer])
def billing(request: Request, ctx: Context) -> Patch:
    return Request.answer.set(ctx.ask(BILLING, {"text": request.text}))


@flow.recorded(writes=[Request.answer])
def technical(request: Request, ctx: Context) -> Patch:
    return Request.answer.set(ctx.ask(TECHNICAL, {"text": request.text}))


@flow.route(sort, billing=billing, technical=technical)
def to_desk(request: Request, ctx: Context) -> Choice:
    return Choice(request.sorting.desk, because=request.sorting.reason)


flow.chain(START, sort)
flow.chain(billing, END)
flow.chain(technical, END)
