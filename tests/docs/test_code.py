"""Each test runs the Python blocks of the page that it is named for, with what those blocks take for granted."""

import asyncio
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import Mock

import pydantic_ai
import pytest
from django.db import connection, models, transaction
from django.test.utils import isolate_apps
from django.urls import include, path
from pydantic import BaseModel

import vidima
from audit.events import Signer
from audit.retention import erase_thread
from tests import harness
from tests.docs.pages import NAMES, Page
from tests.vidima.examples.conftest import service  # noqa: F401
from vidima import END, START, Append, Flow, Input, Passage, Patch, Prompt, Replace, State
from vidima.evals import Check, Grader
from vidima.examples import support
from vidima.examples.services import client
from vidima.examples.support.state import Reply
from vidima.testing import InTurn, run_flow
from vidima.webhooks.delivery import new_secret, signed_headers
from workflow.agents.tools import Parameters
from workflow.config import Config
from workflow.runtime.registry import add_flow
from workflow.simulation.simulation import FREE


def test_each_page_with_python_has_a_test_here():
    pages = {name.lower().replace("-", "_") for name in NAMES if Page(name).python} - {"tutorial"}
    assert {name for name in pages if f"test_{name}" not in globals()} == set()


def test_readme(code, capsys):
    code.run("Flow(")
    thread = run_flow(code.flow, {"text": "I was charged $45 twice."}, script={code.PROPOSE: Decimal(45)})
    assert (thread.status, capsys.readouterr().out) == ("waiting_for_human_review", "")
    assert thread.approve(by="ada").status == "completed"
    assert capsys.readouterr().out == "Paying $45, as approved by ada\n"


def test_flows(code):
    for words in ("class Letter", "def draft", "flow.route", "flow.fallback"):
        code.run(words)
    inputs = {"question": "Why?", "max_words": 2}

    thread = run_flow(code.flow, inputs, script={code.DRAFT: InTurn("Far too many words.", "Because.")})
    assert (thread.status, thread.state.answer, thread.facts) == ("completed", "Because.", {"drafts": 2})

    thread = run_flow(code.flow, inputs, script={code.DRAFT: "Far too many words."})
    assert (thread.status, thread.state.drafts, thread.path[-1]) == ("completed", 3, "apologise")

    class Job(State):
        pages: Input[list[str]]

    flow = Flow("jobs", Job)
    nodes = idle(flow, "intake", "check_identity", "check_credit", "decide", "split", "summarise", "combine")
    code.run("flow.fork", flow=flow, Job=Job, **nodes)
    flow.chain(START, code.intake)
    flow.chain(code.check_identity, code.decide, code.split)
    flow.chain(code.check_credit, code.decide)
    flow.chain(code.summarise, code.combine, END)
    thread = run_flow(flow, {"pages": ["a", "b"]})
    assert (thread.status, thread.path.count("summarise")) == ("completed", 2)


def test_changing(code):
    class Old(State):
        address: Input[dict[str, str]]

    class Letter(Old):
        country: Replace[str]

    old = Flow("letters", Old)
    review = old.gate("review", subject=Old.address)
    old.chain(START, review)
    old.outcomes(review, approved=(send_it := idle(old, "send_it")["send_it"]), rejected=END)
    old.chain(send_it, END)

    code.run("flow.migrate", Letter=Letter)
    code.flow.chain(START, *idle(code.flow, "sanctions", "deliver").values(), END)
    thread = run_flow(old, {"address": {"country": "NO"}}).move(code.flow)
    assert (thread.path, thread.state.country) == (["review", "sanctions", "deliver"], "NO")


def test_children(code):
    code.run("flow.call")
    assert code.thread.path == ["hotel", "confirm"]


def test_gates(code, capsys):
    code.run("class Claim")
    thread = run_flow(code.flow, {"asked_usd": 800}).request_changes("Half of that.").edit(Decimal(600))
    assert thread.approve(by="ada").status == "waiting_for_human_review"
    assert thread.approve(by="ben").status == "completed"
    assert capsys.readouterr().out == "Paying $600, approved by ada and ben\n"

    code.run("large_claims")
    thread = run_flow(code.flow, {"asked_usd": 800}).advance(timedelta(days=2)).approve(by="ada").approve(by="ben")
    assert (thread.status, thread.path) == ("completed", ["manager", "deputy", "finance", "pay"])

    code.run("class Invoice")
    inputs = {"due": datetime.now(UTC) + timedelta(days=1)}
    assert run_flow(code.flow, inputs).send(code.payment, Decimal(120)).status == "completed"
    assert run_flow(code.flow, inputs).advance(timedelta(days=2)).status == "failed"


def idle(flow, *names):
    """Nodes that do nothing, by name."""

    def declare(name):
        def body(state, ctx):
            return Patch()

        body.__name__ = name
        return flow.pure()(body)

    return {name: declare(name) for name in names}


class Bank:
    class Declined(Exception):
        pass

    def __init__(self):
        self.payments = {}

    def find(self, reference):
        return self.payments.get(reference)

    def pay(self, amount, reference):
        if amount > 100:
            raise self.Declined("no funds")
        self.payments[reference] = SimpleNamespace(id="receipt-1")
        if amount == 13:
            raise ConnectionError
        return self.payments[reference]


def test_recovery(code):
    class Order(State):
        amount: Input[int]
        receipt: Replace[str]

    flow = Flow("orders", Order)
    code.run("def pay", flow=flow, Order=Order, bank=Bank(), **idle(flow, "tell_the_customer"))
    flow.chain(START, code.pay, END)
    flow.chain(code.tell_the_customer, END)
    assert [run_flow(flow, {"amount": amount}).state.receipt for amount in (5, 13)] == ["receipt-1"] * 2
    assert run_flow(flow, {"amount": 500}).path == ["pay", "tell_the_customer"]


def test_limits(code):
    class Invoice(State):
        vendor: Input[str]

    flow = Flow("invoices", Invoice)
    code.run("Limit(", flow=flow, Invoice=Invoice, Payment=str, review=flow.gate("review", subject=Invoice.vendor))
    assert (flow.limits["pay"], len(code.SMALL.limits)) == ((code.ERP, code.VENDOR), 1)


class Sorting(BaseModel):
    desk: str


def test_models(code):
    class Ticket(State):
        text: Input[str]
        sorting: Replace[Sorting]

    code.run("def sort", flow=Flow("tickets", Ticket), Ticket=Ticket, Sorting=Sorting)
    code.flow.chain(START, code.sort, END)
    thread = run_flow(code.flow, {"text": "Hello"}, script={code.SORT: {"desk": "cards"}})
    assert (thread.state.sorting.desk, thread.cost.usd > 0) == ("cards", True)

    code.run("def search")
    assert code.search.price == Decimal("0.002")
    assert code.search.codec.decode([[{"source": "a", "text": "b"}]]) == [[Passage(source="a", text="b")]]

    class Report(State):
        pages: Input[list[str]]
        summaries: Append[str]

    summary = Prompt("summary", "{{ page }}", version="1")
    code.run("async def", flow=Flow("reports", Report), Report=Report, SUMMARY=summary)
    code.flow.chain(START, code.summarise, END)
    assert run_flow(code.flow, {"pages": ["a", "b"]}, script={summary: str.upper}).state.summaries == ["A", "B"]


def test_budgets(code, db):
    class Ticket(State):
        text: Input[str]

    def start(flow, *arguments, **options):
        flow.chain(START, END)
        started.append(harness.Handle(real_start(flow, *arguments, **options)))

    started, real_start = [], code.vidima.start
    code.run("Budget(", Ticket=Ticket, vidima=SimpleNamespace(start=start))
    assert (code.flow.budget.usd, started[0].budget_nanos) == (Decimal("0.25"), 2 * 10**9)

    flow = Flow("charging", Ticket)

    @flow.recorded()
    def ask(ticket, ctx):
        code.run("ctx.charge", ctx=ctx)
        return Patch()

    flow.chain(START, ask, END)
    assert run_flow(flow, {"text": "Why?"}).cost.model_input_tokens == 1200


def test_agents(code):
    @code.tool(version="1")
    def list_payments() -> list[str]:
        """The customer's payments."""

    task = Prompt("task", "{{ message }}", version="1")
    code.run("class Dispute", TASK=task, list_payments=list_payments, find_refund=lambda *_, **__: None)
    code.run("run_flow(")
    assert (code.thread.status, code.thread.state.answer) == ("completed", "Done.")
    assert "clerk.refund" in code.thread.path
    code.run("def credit")
    offered = Parameters(code.credit).schema.parameters["properties"]
    assert (list(offered), offered["amount_usd"]["anyOf"][0]["maximum"]) == (["iban", "amount_usd"], 500)

    def refund(payment_id: str, amount_usd: Decimal) -> str: ...

    code.run("pydantic_agent=", support_agent=pydantic_ai.Agent(tools=[refund]))
    thread = run_flow(code.flow, code.inputs, script={task: InTurn(code.asks, "Done."), "refund": "Paid."})
    assert thread.approve().state.answer == "Done."


def test_files(code):
    code.run("Workspace(")
    code.flow.chain(START, code.write_notes, END)
    assert len(run_flow(code.flow).state.commit) >= 40


class Outside:
    """The example service's ledgers, as the page's `bank` and `post`."""

    payments = property(lambda _: client.ledgers()["payments"])
    sent = property(lambda _: client.ledgers()["mail"])


def test_testing(code, service):  # noqa: F811
    code.run("run_node(")
    code.test_a_failed_policy_check_routes_to_human_review()

    cited = [passage.source for passage in support.knowledge_search.function("The garage charged me twice")]
    first, second = (
        Reply(text=f"We refund ${usd}.", refund_usd=usd, citations=cited[:1]) for usd in ("45.00", "20.00")
    )
    names = ("CLASSIFY", "DRAFT", "knowledge_search", "refund", "send_approved")
    code.run("request_changes", first_draft=first, second_draft=second, **{n: getattr(support, n) for n in names})
    assert code.thread.state.reply == second

    code.run("check_recovery(", draft=first, bank=Outside(), post=Outside())
    code.test_no_crash_loses_or_repeats_a_payment()


def test_retention(code, db):
    flow = Flow("empty", State)
    flow.chain(START, END)
    thread, copies = harness.run(flow), Mock()
    code.run("@receiver", MyCopy=copies)
    try:
        erase_thread(thread.id, Signer.command(), reason="Asked for")
    finally:
        code.thread_erased.disconnect(code.forget)
    copies.objects.filter.assert_called_once_with(thread_id=str(thread.id))


def test_evals(code):
    code.run("@check")
    assert isinstance(code.too_long, Check) and isinstance(code.polite, Grader)
    trial = SimpleNamespace(state=SimpleNamespace(reply=Reply(text="word " * 121)))
    assert code.too_long.find(trial) == "121 words"


def test_api(code):
    class Claim(State):
        refund: Input[int]

    code.run("flow.gate", flow=Flow("claims", Claim), Claim=Claim)
    code.flow.chain(START, code.sign_off)
    code.flow.outcomes(code.sign_off, approved=END, rejected=END)
    assert code.flow.graph.gate("sign_off").allow_api


def test_callers(code, transactional_db, monkeypatch, capsys):
    class Chat(State):
        question: Input[str]
        answer: Replace[str]

    monkeypatch.setattr(
        "workflow.runtime.context.candidates", lambda _: [vidima.StandIn("m", lambda *_: "Sorry.", price=FREE)]
    )
    code.run("stream=True", flow=Flow("chat", Chat), Chat=Chat, REPLY=Prompt("reply", "{{ question }}", version="1"))
    code.flow.chain(START, code.answer, END)
    add_flow(code.flow)
    monkeypatch.setattr("workflow.broker.wake", lambda *_: harness.work())
    code.run("vidima.result")
    assert capsys.readouterr().out == "completed\nSorry.\n"
    code.run("async def show")
    asyncio.run(code.show(code.thread_id))
    assert capsys.readouterr().out.endswith("Sorry.\n")

    class Report(State):
        day: Input[date]

    code.run("flow.schedule", flow=Flow("reports", Report))
    code.flow.chain(START, END)
    code.run("next_after", datetime=datetime, UTC=UTC, run_flow=run_flow)
    assert (code.due.hour, code.thread.state.day) == (3, date(2027, 3, 28))


def test_notifications(code):
    secret, body = new_secret(), '{"type": "webhook.test"}'
    request = SimpleNamespace(body=body.encode(), headers=signed_headers("1", body, [secret]))
    code.run("Webhook(", secret=secret, request=request)
    assert code.message == {"type": "webhook.test"}


@pytest.fixture
def order_model(transactional_db):
    with isolate_apps("vidima"):

        class Order(models.Model):
            total = models.IntegerField()
            refunded = models.IntegerField(default=0)

            class Meta:
                app_label = "vidima"

    with connection.schema_editor() as schema:
        schema.create_model(Order)
    yield Order
    with connection.schema_editor() as schema:
        schema.delete_model(Order)


def test_embedding(code, order_model, django_user_model, settings, tmp_path):
    code.run("INSTALLED_APPS", INSTALLED_APPS=[], BASE_DIR=tmp_path, DEBUG=True)
    assert set(code.INSTALLED_APPS) <= set(settings.INSTALLED_APPS)
    Config(flows=code.VIDIMA_FLOWS, home=code.VIDIMA_HOME, production=code.VIDIMA_PRODUCTION)

    code.run("urlpatterns", urlpatterns=[], path=path, include=include)
    assert code.urlpatterns[0].resolve("back-office/flows/review/")

    class Return(State):
        order: Input[int]
        amount: Replace[int]

    flow = Flow("returns", Return)
    sign_off = flow.gate("sign_off", subject=Return.amount)
    code.run("def price", flow=flow, Return=Return, sign_off=sign_off, Order=order_model, F=models.F)
    flow.chain(START, code.price, sign_off)
    flow.outcomes(sign_off, approved=code.refund, rejected=END)
    flow.chain(code.refund, END)
    add_flow(flow)

    code.run("vidima.start", transaction=transaction, user=django_user_model.objects.create_user("ada"))
    harness.work()
    harness.Handle(code.thread_id).decide()
    assert order_model.objects.get().refunded == 35


def test_workers(code, db):
    class Invoice(State):
        text: Input[str]

    flow, erp = Flow("invoices", Invoice), Mock()
    review = flow.gate("review", subject=Invoice.text)
    code.run("queue=", flow=flow, review=review, erp=erp, Patch=Patch)
    flow.chain(START, review)
    flow.outcomes(review, approved=code.book, rejected=END)
    flow.chain(code.book, END)
    assert run_flow(flow, {"text": "Paper"}).approve(by="ada").status == "completed"
    erp.book.assert_called_once()

    code.run("priority=", vidima=vidima)
    assert harness.Handle(code.thread_id).priority_name == "high"
