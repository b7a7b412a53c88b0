"""`editable=[...]`, and edits of an agent's tool call."""

from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, model_validator
from pytest_django.asserts import assertContains, assertNotContains

from review.models import Decision
from tests.harness import run
from tests.review.test_editing import edit
from tests.workflow.web.refunds import moved_on
from tests.workflow.web.test_typed_forms import Submitted
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Flow,
    FlowError,
    Input,
    Message,
    Prompt,
    Refused,
    Replace,
    State,
    ToolCall,
    tool,
)
from vidima.testing import InTurn, run_flow
from workflow.definition.stored_json import tagged
from workflow.machine.gates import changed_outside


class Line(BaseModel):
    sku: str
    amount_usd: Decimal = Field(alias="amount", gt=0)


class Address(BaseModel):
    city: str
    country: str


class Invoice(BaseModel):
    payee: str
    urgent: bool
    address: Address
    lines: list[Line]


LINES = [{"sku": "a", "amount": "10"}, {"sku": "b", "amount": "20"}]
INVOICE = {"payee": "Acme", "urgent": True, "address": {"city": "Oslo", "country": "NO"}, "lines": LINES}
MEMBERS = ["address.city", "lines.*.amount_usd"]


def reviewing(kind, editable=True):
    class Job(State):
        asked: Input[kind]
        draft: Replace[kind]

    flow = Flow("reviewing", Job)

    @flow.pure(writes=[Job.draft])
    def propose(job, ctx):
        return Job.draft.set(job.asked)

    review = flow.gate("review", subject=Job.draft, editable=editable)
    flow.chain(START, propose, review)
    flow.outcomes(review, approved=END, rejected=END)
    return flow


def drawn(client, request):
    """What a browser would post for the edit page as it is drawn."""
    return Submitted(client.get(f"/review/{request.id}/edit/").context["form"]).data


def test_the_named_members_can_be_edited():
    edited = INVOICE | {"address": {"city": "Bergen", "country": "NO"}, "lines": [LINES[0], LINES[1] | {"amount": "5"}]}
    thread = run_flow(reviewing(Invoice, MEMBERS), {"asked": INVOICE}).edit(Invoice(**edited)).approve()
    assert thread.state.draft == Invoice(**edited)


def test_a_star_may_come_first():
    thread = run_flow(reviewing(list[Line], ["*.amount_usd"]), {"asked": LINES})
    assert thread.edit([LINES[0] | {"amount": "1"}, LINES[1]]).state.draft[0].amount_usd == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"payee": "Mallory"}, "payee"),
        ({"address": {"city": "Oslo", "country": "SE"}}, "address.country"),
        ({"lines": LINES[:1]}, "lines"),
        ({"lines": LINES * 2}, "lines"),
        ({"lines": LINES[::-1]}, "lines.0.sku"),
    ],
)
def test_a_change_to_anything_else_is_refused(change, named):
    thread = run_flow(reviewing(Invoice, MEMBERS), {"asked": INVOICE})
    with pytest.raises(Refused, match=f"would change `{named}`"):
        thread.edit(INVOICE | change)
    assert thread.approve().state.draft == Invoice(**INVOICE)


@pytest.mark.parametrize(
    ("before", "after", "outside"),
    [
        ({"n": 1}, {"n": True}, [("n",)]),
        ({"n": 1}, {"n": 1.0}, [("n",)]),
        ({}, {"n": None}, [("n",)]),
        (
            {"at": tagged("datetime", "12:00Z", zone="UTC")},
            {"at": tagged("datetime", "12:00Z", zone="Europe/London")},
            [("at",)],
        ),
        ({"to": {}}, {"to": {"city": "Oslo"}}, []),
        ({"to": None}, {"to": {"city": "Oslo"}}, [("to",)]),
        ({"by": {"a": 1}}, {"by": {"a": 2}}, []),
        ({"by": {"a": 1}}, {"by": {"a": 1, "b": 2}}, [("by",)]),
    ],
)
def test_what_counts_as_a_change(before, after, outside):
    assert changed_outside([("to", "city"), ("by", "*")], before, after) == outside


@pytest.mark.parametrize("editable", [["total"], ["lines.amount_usd"], ["payee.*"], [""], [], "payee", [1]])
def test_a_flow_that_names_no_real_member_does_not_load(editable):
    with pytest.raises(FlowError, match="`editable` of review"):
        _ = reviewing(Invoice, editable).graph


def test_the_members_are_part_of_the_fingerprint_in_any_order_or_spelling():
    named = reviewing(Invoice, MEMBERS).graph.fingerprint
    assert named == reviewing(Invoice, ["lines.*.amount", "address.city"]).graph.fingerprint
    assert named != reviewing(Invoice, MEMBERS[:1]).graph.fingerprint
    assert reviewing(Invoice).graph.structure["nodes"]["review"]["gate"] == {"subject": "draft", "editable": True}


def test_a_member_that_a_validator_derives_must_be_editable_too():
    class Priced(BaseModel):
        count: int
        total: int = 0

        @model_validator(mode="after")
        def add_up(self):
            self.total = self.count * 10
            return self

    with pytest.raises(Refused, match="would change `total`"):
        run_flow(reviewing(Priced, ["count"]), {"asked": {"count": 1}}).edit({"count": 2, "total": 10})
    thread = run_flow(reviewing(Priced, ["count", "total"]), {"asked": {"count": 1}}).edit({"count": 2, "total": 10})
    assert thread.state.draft.total == 20


@pytest.mark.django_db(transaction=True)
def test_the_page_shows_other_members_read_only_and_the_server_holds_to_it(rita):
    thread = run(reviewing(Invoice, MEMBERS), asked=INVOICE)
    request = moved_on(thread.id)
    page = rita.get(f"/review/{request.id}/edit/")
    open_fields = [name for name, field in page.context["form"].fields.items() if "readonly" not in field.widget.attrs]
    assert open_fields == ["draft.address.city", "draft.lines.0.amount_usd", "draft.lines.1.amount_usd"]
    assertNotContains(page, 'name="_add"')
    assertNotContains(page, 'name="_remove"')

    form = {name: value for name, value in drawn(rita, request).items() if name != "draft.urgent"}  # it is disabled
    for change, why in [
        ({"draft.payee": "Mallory"}, "would change `payee`"),
        ({"_row": "draft.lines.0"}, "would change `lines`"),
        ({"draft.lines.1.amount_usd": "0"}, 'id="id_draft.lines.1.amount_usd_error"'),
    ]:
        assertContains(edit(rita, request, **form | change), why, status_code=422)
    assert not Decision.objects.exists()
    edit(rita, request, **form | {"draft.lines.1.amount_usd": "2.50"})
    assert thread.state["draft"] == INVOICE | {"lines": [LINES[0], LINES[1] | {"amount": "2.50"}]}


TASK = Prompt("refund_task", "Help.", version="1")
ARGUMENTS = {"account": "A-1", "amount_usd": "80"}


class Errand(AgentState):
    answer: Replace[str]


def clerk(editable):
    flow, paid = Flow("clerk", Errand), []

    @tool(version="1")
    def refund(account: str, amount_usd: Annotated[Decimal, Field(le=100)]) -> str:
        paid.append((account, amount_usd))
        return "Paid."

    agent = Agent(flow, "clerk", TASK, values=lambda errand: {}, answer=Errand.answer)
    agent.non_idempotent(refund, approval={"editable": editable})
    flow.chain(START, agent.start)
    agent.then(END)
    return flow, paid


def asked_to_refund(editable=True):
    asks = Message(role="assistant", tool_calls=[ToolCall(tool="refund", arguments=ARGUMENTS)])
    return run_flow(clerk(editable)[0], {}, script={TASK: InTurn(asks, "Done."), "refund": "Paid."})


LESS = ARGUMENTS | {"amount_usd": "8"}


@pytest.mark.parametrize(
    "given",
    [
        LESS,
        ARGUMENTS | {"amount_usd": Decimal(8)},
        ToolCall(tool="refund", arguments=LESS),
        {"tool": "refund", "arguments": LESS},
    ],
)
def test_the_kit_edits_a_tool_call_given_its_arguments_or_all_of_it(given):
    thread = asked_to_refund(["amount_usd"]).edit(given)
    assert thread.state.tool_call == ToolCall(tool="refund", arguments=LESS)
    assert thread.approve().status == "completed"


@pytest.mark.parametrize(
    ("editable", "given", "why"),
    [
        (True, ToolCall(tool="close_account", arguments=LESS), "would change `tool`"),
        (True, ToolCall(tool="refund", arguments=LESS, id="c2"), "would change `id`"),
        (True, ARGUMENTS | {"amount_usd": "101"}, "less than or equal to 100"),
        (True, {"amount_usd": "8"}, "account: Field required"),
        (True, LESS | {"tool": "close_account"}, "Extra inputs"),
        (["amount_usd"], ARGUMENTS | {"account": "B-2"}, "would change `arguments.account`"),
    ],
)
def test_an_edit_of_a_tool_call_is_held_to_its_arguments_and_their_types(editable, given, why):
    with pytest.raises(Refused, match=why):
        asked_to_refund(editable).edit(given)
