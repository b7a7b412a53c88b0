from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.vidima.cli.conftest import vidima  # noqa: F401
from vidima import END, START, Fatal, Flow, Input, Replace, State
from workflow.runtime.registry import add_flow


class Answer(BaseModel):
    text: str
    length: int


class Letter(State):
    text: Input[str]
    amount: Input[Decimal] = Input(Decimal(0))
    day: Input[date | None] = Input(None)
    answer: Replace[Answer]


@pytest.fixture
def letters(transactional_db):
    flow = Flow("letters", Letter)

    @flow.pure(writes=[Letter.answer])
    def echo(letter, ctx):
        if letter.text == "fail":
            raise Fatal("no")
        return Letter.answer.set(Answer(text=letter.text, length=len(letter.text)))

    flow.chain(START, echo, END)
    add_flow(flow)
    return flow


@pytest.fixture
def operator(person, client_of):
    return client_of(person("otto", "operator"))
