"""A tool gets the values that its signature allows and its reviewer saw, and no others."""

import functools
import itertools
import json
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from annotated_types import Le
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    Base64Bytes,
    BaseModel,
    Field,
    SecretStr,
    StrictInt,
    conint,
    validate_call,
)

from audit.integrity.database import verify_thread
from review.actions import edit
from review.models import ReviewRequest
from tests.harness import run, start, work
from tests.vidima.api.callers import Caller
from tests.workflow.agents.desk import TASK, WAITING, Job, asks, desk, in_the_kit, told, uses
from tests.workflow.calls import wire
from tests.workflow.calls.wire import Say
from vidima import END, START, Flow, FlowError, Replace, State, ToolCall
from vidima.testing import REAL, InTurn, run_flow, run_node
from workflow.agents.tools import Parameters
from workflow.calls.tools import Tool
from workflow.definition.codec import Codec
from workflow.errors import Refused
from workflow.machine.state import Counters
from workflow.store.queries import register

pytestmark = pytest.mark.sqlite

LONG = "1234567.123456789012345678901"
ran = []


@pytest.fixture(autouse=True)
def _nothing_has_run():
    ran.clear()


def taking(hint, *default):
    def pay(usd):
        ran.append(usd)
        return "Paid."

    pay.__annotations__, pay.__defaults__ = {"usd": hint, "return": str}, default
    return pay


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def schema_of(function):
    return Parameters(Tool(function, version="1")).schema.parameters


AT_MOST_100 = {
    "Field as the default": taking(int, Field(le=100)),
    "Field in Annotated": taking(Annotated[int, Field(le=100)]),
    "annotated_types": taking(Annotated[int, Le(100)]),
    "conint": taking(conint(le=100)),
    "both, in Annotated": taking(Annotated[int, Field(le=100)], Field(gt=0)),
    "both, in the default": taking(Annotated[int, Field(gt=0)], Field(le=100)),
    "a string": taking("Annotated[int, Field(le=100)]"),
    "decorated": decorated(taking("int", Field(le=100))),
}


@pytest.mark.parametrize("pay", AT_MOST_100.values(), ids=AT_MOST_100)
def test_a_limit_is_in_the_schema_and_is_enforced(pay):
    assert (schema_of(pay)["properties"]["usd"]["maximum"], schema_of(pay)["required"]) == (100, ["usd"])
    thread = in_the_kit(pay, {"usd": 101}, {}, {"usd": 100}).approve()
    assert ("less than or equal to 100" in told(thread)[0], "required" in told(thread)[1], ran) == (True, True, [100])


@pytest.mark.parametrize(
    "pay",
    [
        taking(int, 7),
        taking(int, Field(7, description="Dollars.")),
        taking(Annotated[int, Field(default=7)]),
        taking(Annotated[int, Field(gt=0)], 7),
        taking(int, Field(default_factory=lambda: 7)),
        taking(Annotated[int, Field(default_factory=lambda: 7)]),
        taking(int, Field(7, exclude=True)),
    ],
)
def test_a_default_is_shown_and_is_what_runs(pay):
    thread = in_the_kit(pay, {})
    assert ("required" in schema_of(pay), thread.state.tool_call.arguments) == (False, {"usd": 7})
    assert (thread.approve().status, ran) == ("completed", [7])


@pytest.mark.parametrize(
    "pay",
    [
        taking(int, Field(0, alias="dollars", description="How much.")),
        taking(Annotated[int, Field(alias="dollars", description="How much.")], 0),
        taking(Annotated[int, Field(description="How much.")], Field(0, validation_alias="dollars")),
        taking(int, Field(0, validation_alias=AliasChoices("dollars", "bucks"), description="How much.")),
        validate_call(taking(int, Field(0, alias="dollars", serialization_alias="sum", description="How much."))),
    ],
)
def test_the_model_uses_an_alias_and_the_reviewer_sees_the_name(pay):
    assert {name: part["description"] for name, part in schema_of(pay)["properties"].items()} == {
        "dollars": "How much."
    }
    thread = in_the_kit(pay, {"usd": 9}, {"dollars": 5})
    assert ("usd: Extra inputs" in told(thread)[0], thread.state.tool_call.arguments) == (True, {"usd": 5})
    assert (thread.approve().status, ran) == ("completed", [5])


@pytest.mark.parametrize("pay", [taking(StrictInt), taking(int, Field(strict=True))])
def test_a_strict_parameter_takes_no_text(pay):
    assert ("valid integer" in told(in_the_kit(pay, {"usd": "5"}, {"usd": 5}).approve())[0], ran) == (True, [5])


def test_parameters_may_have_names_that_pydantic_keeps_for_itself():
    def pay(json: int, model_config: int, _id: int, copy: int = Field(4, le=4)) -> str:
        ran.append((json, model_config, _id, copy))
        return "Paid."

    thread = in_the_kit(pay, {"json": 1, "model_config": 2, "_id": 3}, approval={"editable": ["json"]})
    thread.edit({"json": 0, "model_config": 2, "_id": 3, "copy": 4}).approve()
    assert ran == [(0, 2, 3, 4)]


@pytest.mark.parametrize("wrap", [lambda function: function, validate_call])
def test_validators_and_factories_run_once(db, server, wrap):
    serials = itertools.count(1)

    def pay(
        cents: Annotated[int, AfterValidator(lambda usd: usd * 100)],
        n: int = Field(default_factory=lambda: next(serials)),
    ) -> str:
        ran.append((cents, n))
        return "Paid."

    server.will(uses("pay", cents=5), "Done.")
    thread = run(desk(wrap(pay)))
    assert thread.state["tool_call"]["arguments"] == {"cents": 500, "n": 1}
    thread.decide()
    assert ran == [(500, 1)]


class Credit(BaseModel):
    cents: int = Field(0, serialization_alias="amountCents")


class Line(BaseModel):
    cents: int = Field(alias="amountCents")


BERLIN = ZoneInfo("Europe/Berlin")
TAG_LIKE = {"$vidima": "decimal", "value": "1"}


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (Credit, {"cents": 500}, Credit(cents=500)),
        (list[Line], [{"amountCents": 500}], [Line(amountCents=500)]),
        (Base64Bytes, "/wA=", b"\xff\x00"),
        (Annotated[str, AfterValidator(Decimal)], "1.50", Decimal("1.50")),
        (
            Annotated[datetime, AfterValidator(lambda at: at.astimezone(BERLIN))],
            "2026-10-25T01:30:00Z",
            datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN),
        ),
        (dict[str, Any], TAG_LIKE, TAG_LIKE),
    ],
)
def test_a_value_reaches_the_tool_as_it_was_validated(db, server, hint, given, expected):
    server.will(uses("pay", usd=given), "Done.")
    thread = run(desk(taking(hint)))
    thread.decide()
    assert (thread.status, repr(ran)) == ("completed", repr([expected]))


def test_a_call_that_the_release_stored_runs_with_the_same_values():
    def book(
        usd: Annotated[Decimal, Field(alias="USD")],
        json: bytes,
        at: datetime,
        line: Line,
        rate: float | Decimal,
        tags: set[str],
        when: date | str,
        wait: timedelta = timedelta(hours=1),
    ) -> str:
        ran.extend([usd, json, at, line, rate, tags, when, wait])
        return "Booked."

    stored = {"usd": "12.50", "json": "abcd", "at": "2026-03-01T09:30:00+01:00", "line": {"amountCents": 5}}
    stored |= {"rate": "0.5", "tags": ["a"], "when": "2026-01-01", "wait": "PT1H"}
    run_node(desk(book), "clerk.book", {"tool_call": ToolCall(tool="book", arguments=stored)}, script={"book": REAL})
    at, line = datetime(2026, 3, 1, 9, 30, tzinfo=timezone(timedelta(hours=1))), Line(amountCents=5)
    assert ran == [Decimal("12.50"), b"abcd", at, line, Decimal("0.5"), {"a"}, date(2026, 1, 1), timedelta(hours=1)]


@pytest.mark.parametrize(
    ("pay", "why"),
    [
        (taking(SecretStr), "cannot be stored: usd: a SecretStr"),
        (taking(list[SecretStr] | None, None), "cannot be stored"),
        (taking("Undefined"), "'Undefined' is not defined"),
        (taking(int, Field(validation_alias=AliasPath("sums", 0))), "the alias of `usd`"),
    ],
)
def test_a_parameter_that_cannot_work_is_refused_at_load(pay, why):
    with pytest.raises(FlowError, match=why):
        desk(pay)


def test_a_result_that_cannot_be_stored_is_refused_at_load():
    def unlock() -> SecretStr: ...

    with pytest.raises(FlowError, match="The result of the tool unlock cannot be stored"):
        desk(unlock)


def test_a_binary_result_goes_to_the_model_as_base64():
    def fetch() -> bytes:
        return b"\x00\xc0\x00"

    assert told(in_the_kit(fetch, {}, approval=False)) == ["AMAA"]


def test_a_call_that_names_another_tool_does_not_run():
    call = ToolCall(tool="look", arguments={"usd": 5})
    visit = run_node(desk(taking(int)), "clerk.pay", {"tool_call": call}, script={"pay": REAL})
    assert (ran, visit.edge.label, "names the tool look" in visit.edge.because) == ([], "error", True)


def test_a_call_that_cannot_be_recorded_needs_no_reconciling():
    flow = desk(taking(int), approval=False, max_calls=0)
    thread = run_flow(flow, script={TASK: InTurn(asks("pay", usd=5), "Done."), "pay": REAL})
    assert (thread.status, ran, told(thread)[0].startswith("The call failed")) == ("completed", [], True)


def with_a_long_number(say):
    """The provider's answer, with LONG as a JSON number in place of 0.125."""
    return lambda seen: json.dumps(wire.answer_to(seen.path, say)).replace("0.125", LONG).encode()


@pytest.mark.parametrize("signature", ["", "c2lnbmVkIGl0"])
def test_a_long_decimal_keeps_its_digits_to_the_tool_and_back_to_the_model(db, server, model, signature):
    calls = [("pay", {"usd": [1.5]}), ("pay", {"usd": [0.125]})]
    server.will(with_a_long_number(Say("", calls=calls, signature=signature)), "Done.")
    run(desk(taking(list[Decimal]), approval=False, model=model))
    assert (ran, LONG in server.seen[1].text) == ([[Decimal("1.5")], [Decimal(LONG)]], True)


def test_a_long_decimal_keeps_its_digits_in_an_answer_that_is_not_an_object(db, server, model):
    class Sum(State):
        usd: Replace[Decimal]

    flow = Flow("sum", Sum)

    @flow.recorded(writes=[Sum.usd])
    def add(state, ctx):
        return Sum.usd.set(ctx.ask(TASK, {}, output=Decimal, model=model))

    flow.chain(START, add, END)
    server.will(f'{{"value": {LONG}}}')
    assert run(flow).state["usd"] == LONG


@pytest.mark.parametrize(
    ("approval", "why"),
    [
        ({"subject": Job.answer}, "no option `subject`; the subject is always the call"),
        ({"feedback": Job.transcript}, "no option `feedback`"),
        ({"recheck": None}, "no option `recheck`"),
        ({"roles": "finance"}, "no option `roles`; it takes role, title, evidence"),
        (None, "must be True, False or a dict"),
        ("finance", "must be True, False or a dict"),
        ({"editable": ["tool"]}, "tool"),
    ],
)
def test_an_approval_that_makes_no_sense_is_refused_at_load(approval, why):
    with pytest.raises(FlowError, match=why):
        assert desk(taking(int), approval=approval).graph


def test_an_approval_without_options_is_an_approval():
    assert (in_the_kit(taking(int), {"usd": 5}, approval={}).status, ran) == (WAITING, [])


def test_a_program_may_approve_where_the_tool_allows_it(transactional_db, server, person):
    server.will(uses("pay", usd=5), "Done.")
    run(desk(taking(int), approval={"allow_api": True}))
    request = ReviewRequest.objects.get()
    answer = {"outcome": "approved", "manifest_digest": request.manifest_digest}
    Caller(person("rhea", "reviewer")).post(f"requests/{request.pk}/decisions", answer)
    work()
    assert ran == [5]


def refund(payment: str, amount_usd: Annotated[Decimal, Field(le=500, alias="amount")]) -> str:
    ran.append((payment, amount_usd))
    return "Paid."


CHANGED = 'A reviewer changed the arguments of this call to {"payment":"7","amount":"50"}.\n'


def test_an_edited_call_runs_as_edited_and_the_model_is_told_of_that_call_alone():
    call = {"payment": "7", "amount": "500"}
    thread = in_the_kit(refund, call, call, call, approval={"editable": True})
    thread.edit({"payment": "7", "amount_usd": "50"}).approve().approve()
    thread.edit({"payment": "7", "amount_usd": "50"}).reject("No more.")
    assert ran == [("7", 50), ("7", 500)]
    rejected = "A reviewer rejected this call, so it did not run. Their comment: No more."
    assert told(thread) == [CHANGED + "Paid.", "Paid.", CHANGED + rejected]
    assert thread.state.transcript[1].tool_calls[0].arguments == call


def test_an_edit_changes_only_the_named_arguments_within_their_types(transactional_db, server, person):
    server.will(uses("refund", payment="7", amount="500"), "Done.")
    thread = run(desk(refund, approval={"editable": ["amount_usd"]}))
    request, rhea = ReviewRequest.objects.get(), person("rhea", "reviewer")

    def edit_to(tool, **arguments):
        call = {"tool": tool, "arguments": arguments}
        edit(request, by=rhea, subject=call, manifest_digest=request.manifest_digest, authenticated="password")

    for tool, payment, usd, why in [
        ("wipe", "7", "50", "tool"),
        ("refund", "8", "50", "payment"),
        ("refund", "7", "501", "500"),
    ]:
        with pytest.raises(Refused, match=why):
            edit_to(tool, payment=payment, amount_usd=usd)
    edit_to("refund", payment="7", amount_usd="50")
    work()
    thread.decide()
    assert (ran, server.seen[1].body["messages"][-1]["content"]) == ([("7", 50)], CHANGED + "Paid.")
    verify_thread(thread.id)


def test_an_edit_that_the_release_stored_unchecked_is_checked_before_it_runs(monkeypatch):
    monkeypatch.setattr(Codec, "revise", lambda self, stored, edited: edited)
    monkeypatch.setattr(Counters, "edits_of", lambda self, subject: [])
    monkeypatch.setattr(Counters, "add_patchers", lambda self, actors: None)
    thread = in_the_kit(refund, {"payment": "7", "amount": "5"}, approval={"editable": True})
    thread.edit({"payment": "7", "amount_usd": "501"}).approve()
    assert (ran, "less than or equal to 500" in told(thread)[0]) == ([], True)


@pytest.mark.parametrize("approval", [True, False])
def test_a_deploy_may_not_change_how_the_arguments_of_an_effect_read(db, approval):
    start(desk(taking(Line), approval=approval))
    with pytest.raises(FlowError, match="still version 1"):
        register(desk(taking(list[Line]), approval=approval))


def test_the_edit_form_takes_the_named_argument_alone(transactional_db, server, person, client_of):
    server.will(uses("refund", payment="7", amount="500"), "Done.")
    thread = run(desk(refund, approval={"editable": ["amount_usd"]}))
    request, client = ReviewRequest.objects.get(), client_of(person("rhea", "reviewer"))

    def save(payment, usd):
        posted = {"_digest": request.manifest_digest, "arguments.payment": payment, "arguments.amount_usd": usd}
        return client.post(f"/review/{request.pk}/edit/", posted).status_code

    assert [save("7", "501"), save("8", "50"), save("7", "50")] == [422, 422, 302]
    work()
    thread.decide()
    assert ran == [("7", 50)]
