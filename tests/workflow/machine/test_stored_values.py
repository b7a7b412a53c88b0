"""What was stored comes back."""

from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any

import pytest
from django.db.models import Sum as Total
from django.db.models.functions import Length
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel

import vidima
from tests.harness import run
from tests.workflow.definition.generated import LISBON, REPEATED_HOUR
from vidima import END, START, Append, Choice, Fatal, Flow, Input, InvalidInput, Patch, Replace, State, Sum
from workflow import serializers
from workflow.models import Blob, Event, Thread
from workflow.store import queries

pytestmark = pytest.mark.django_db


class Colour(Enum):
    RED = "red"


class Rich(BaseModel):
    amount: Decimal
    day: date
    at: datetime
    colour: Colour
    pair: tuple[int, float]


class Box(State):
    text: Input[str] = Input("")
    rounds: Input[int] = Input(1)
    copy: Replace[str]
    rich: Replace[Rich]
    anything: Replace[Any]
    lines: Append[str]
    total: Sum[Decimal]


def one_step(body, then=lambda box: None, name="one_step"):
    flow = Flow(name, Box, facts=[Box.copy])

    @flow.pure(writes=[Box.copy, Box.rich, Box.anything, Box.lines, Box.total])
    def write(box, ctx):
        return body(box)

    gap = flow.wait("gap", until=lambda box: datetime(2000, 1, 1, tzinfo=UTC))  # the next step reads from the database

    @flow.pure()
    def read(box, ctx):
        then(box)
        return Patch()

    flow.chain(START, write, gap, read, END)
    return flow


def test_values_come_back_with_their_declared_types():
    rich = Rich(amount="0.10", day="2026-02-03", at="2026-02-03T04:05:06.000007Z", colour="red", pair=(2**70, 0.1))
    seen = []
    patch = Box.rich.set(rich) | Box.total.add(Decimal("0.1")) | Box.total.add(Decimal("0.2"))
    run(one_step(lambda box: patch, lambda box: seen.extend([box.rich, box.total])))
    assert seen == [rich, Decimal("0.3")]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"])).map(lambda text: f"\0{text}\r\n\u202e😀\\u0000"))
def test_any_text_comes_back_unchanged(text):
    thread = run(one_step(lambda box: Box.copy.set(box.text)), text=text)
    assert (thread.state["text"], thread.state["copy"], thread.facts) == (text, text, {"copy": text})


@pytest.mark.parametrize("moment", [*REPEATED_HOUR, datetime(2026, 3, 28, 9, tzinfo=LISBON)])
def test_a_time_keeps_its_zone_and_programs_get_plain_text(moment):
    seen = []
    thread = run(one_step(lambda box: Box.anything.set(moment), lambda box: seen.append(box.anything)))
    assert [(each.tzinfo, each.isoformat()) for each in seen] == [(LISBON, moment.isoformat())]
    assert thread.state["anything"] == moment.isoformat()


def test_an_input_is_validated_once_and_stays_readable_when_it_is_no_longer_valid():
    checks, seen = [], []

    def in_cents_the_first_time(dollars):
        checks.append(dollars)
        assert len(checks) == 1
        return dollars * 100

    class Refund(State):
        cents: Input[Annotated[int, AfterValidator(in_cents_the_first_time)]]

    flow = Flow("refund", Refund)

    @flow.pure()
    def read(refund, ctx):
        seen.append(refund.cents)
        return Patch()

    flow.chain(START, read, END)
    assert (run(flow, cents=5).status, checks, seen) == ("completed", [5], [500])


def test_any_text_can_be_an_error():
    def fail(box):
        raise Fatal("nul \0, half a pair \ud800")

    thread = run(one_step(fail))
    assert thread.status == "failed"
    assert "half a pair" in thread.reason


def test_text_that_is_not_unicode_is_refused_at_the_start():
    with pytest.raises(InvalidInput, match="text"):
        vidima.start(one_step(Patch), {"text": "\ud800"})
    assert not Thread.objects.exists()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def spoiled():
    rich = Rich(amount=1, day=date.today(), at=datetime.now(UTC), colour="red", pair=(1, 1))
    rich.amount = "many"
    return rich


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("copy", lambda: 5),
        ("copy", lambda: "\ud800"),
        ("copy", lambda: "x" * (4 * 1024 * 1024)),
        ("rich", spoiled),
        ("anything", object),
        ("anything", lambda: nested(65)),
        ("anything", lambda: nested(400)),
    ],
)
def test_a_value_that_cannot_be_stored_fails_its_step_and_writes_nothing(field, value):
    thread = run(one_step(lambda box: Box.lines.add("half") | getattr(Box, field).set(value())))
    (step,) = serializers.details(thread.row)["steps"]
    assert (thread.status, step["status"], thread.state["lines"]) == ("failed", "failed", [])
    for reason in (thread.reason, step["reason"]):
        assert reason.startswith("write ")
        assert f"`{field}`" in reason


def test_a_value_at_the_depth_limit_is_stored():
    assert run(one_step(lambda box: Box.anything.set(nested(64)))).state["anything"] == nested(64)


def appending():
    flow = Flow("appending", Box)

    @flow.pure(writes=[Box.lines], max_visits=1000)
    def grow(box, ctx):
        return Box.lines.add(f"{ctx.visit:04}" * 256)

    @flow.route(grow, more=grow, done=END)
    def more(box, ctx):
        return Choice("more" if len(box.lines) < box.rounds else "done", because="counted")

    flow.chain(START, grow)
    return flow


def test_storage_grows_in_line_with_the_steps():
    def stored(thread):
        blobs = Blob.objects.filter(chain=thread.id).aggregate(size=Total(Length("body")))["size"]
        return blobs + Event.objects.filter(chain=thread.id).aggregate(size=Total(Length("data")))["size"]

    flow = appending()
    short, long = run(flow, rounds=20), run(flow, rounds=200)
    assert stored(long) < 10.2 * stored(short) < 200 * 2048


def test_a_steps_exact_input_can_be_rebuilt_from_its_reference():
    thread = run(appending(), rounds=4)
    third = serializers.details(thread.row)["steps"][2]
    assert queries.state_before(thread.row, third["input_ref"])["lines"] == thread.state["lines"][:2]
