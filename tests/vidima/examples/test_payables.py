"""The payables example in memory, with its real agent, MCP server and ledger."""

import ast
import asyncio
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from django.core.management import call_command

import vidima
from tests.documents import scanned_pdf
from tests.harness import run, work
from tests.workflow.calls.server import server  # noqa: F401
from tests.workflow.calls.wire import Say
from vidima import Attachment, NotPerformed, Refused
from vidima.examples import payables
from vidima.examples.payables import ledger, samples, v2
from vidima.examples.payables.flow import flow, inbox
from vidima.examples.payables.reader import TASK
from vidima.examples.payables.samples import OTHER_IBAN, PAPER, SCANS, TOOLS, scan
from vidima.testing import REAL, run_flow
from workflow.models import Thread

pytestmark = pytest.mark.sqlite

SCRIPT = dict.fromkeys([TASK, "get_order", v2.find_shortfalls], REAL)
PRIVATE = {"vidima", "workflow", "review", "audit", "django"}
WAITING = "waiting_for_human_review"


def arrives(data, **options):
    return run_flow(flow, {"scan": Attachment.of(data, "application/pdf")}, script=SCRIPT, **options)


def paid(erp):
    return [(entry.order, entry.usd) for _, entry in erp.books.payments]


@pytest.mark.parametrize("file", sorted(Path(payables.__file__).parent.glob("*.py")), ids=lambda file: file.name)
def test_it_uses_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.ImportFrom(module="vidima", names=names):
                assert {each.name for each in names} <= set(vidima.__all__)
            case ast.ImportFrom(module=module, level=level) if level != 1:  # 1 is the example's own package
                assert level == 0 and module.partition(".")[0] not in PRIVATE
            case ast.Import(names=names):
                assert not {each.name.partition(".")[0] for each in names} & PRIVATE
            case ast.Attribute(attr=name, value=owner) if name.startswith("_"):
                assert ast.unparse(owner) == "self"


def test_the_cost_centre_rejects_one_line_and_corrects_another_and_the_rest_is_paid(erp):
    thread = arrives(scan("PO-1004", markup="1.00", extra="Express delivery"), learned={"review": 0.001})
    [request], [paper, *_, express] = thread.requests, thread.state.lines
    assert (request.role, request.title) == ("facilities", "Larkfield Office Supply, invoice L-7041")
    assert (paper.amount_usd, paper.ordered_usd) == (
        paper.quantity * Decimal("19.50"),
        paper.quantity * Decimal("18.50"),
    )
    assert (express.item, express.ordered_usd) == ("Express delivery", 0)
    assert not thread.state.policy.allowed and "Express delivery is $35.00 over." in thread.state.policy.reason

    thread.approve("As ordered.", reject_items=[4], edit_items={0: {"amount_usd": str(paper.ordered_usd)}})
    ordered = thread.state.reservation.ordered_usd
    assert (thread.status, thread.state.paid_usd, paid(erp)) == ("completed", ordered, [("PO-1004", ordered)])


def test_a_routine_invoice_passes_once_the_gate_has_learned_and_is_not_paid_twice(erp):
    assert arrives(SCANS["routine-2"]).status == WAITING
    thread = arrives(SCANS["routine-1"], learned={"review": 0.02})
    assert thread.status == "completed"
    again = arrives(SCANS["routine-1"], learned={"review": 0.02})
    assert again.status == "failed" and "PO-1000 has already been invoiced" in again.reason
    assert paid(erp) == [("PO-1000", thread.state.paid_usd)]


def test_a_payment_whose_answer_is_lost_is_found_and_not_repeated(erp, monkeypatch):
    thread, send = arrives(SCANS["routine-1"]), ledger.request

    def request(action, **values):
        answer = send(action, **values)
        if action == "pay":
            raise TimeoutError
        return answer

    monkeypatch.setattr(ledger, "request", request)
    assert (thread.approve().status, paid(erp)) == ("completed", [("PO-1000", thread.state.paid_usd)])


def test_cancelling_or_rejecting_releases_the_reservation(erp):
    for end in (lambda thread: thread.cancel(), lambda thread: thread.reject("Not ours.")):
        thread = arrives(SCANS["routine-3"])
        assert [entry.order for entry in erp.books.reservations.values()] == ["PO-1002"]
        end(thread)
        assert (thread.status, erp.books.reservations, paid(erp)) == ("cancelled", {}, [])


def test_a_child_flow_checks_a_new_vendor_before_the_invoice_is_reviewed(erp):
    thread = arrives(SCANS["new-vendor"])
    [child] = thread.children
    assert child.state.policy.allowed and TOOLS.name not in erp.books.accounts
    child.approve()
    assert (erp.books.accounts[TOOLS.name], [each.role for each in thread.requests]) == (TOOLS.iban, ["engineering"])
    assert thread.approve().status == "completed"


@pytest.mark.parametrize(("iban", "words"), [(OTHER_IBAN, "another account on file"), (f"{PAPER.iban[:-1]}0", "wrong")])
def test_another_bank_account_is_flagged_and_its_rejection_releases_the_reservation(erp, iban, words):
    thread = arrives(scan("PO-1000", iban=iban), learned={"review": 0.001})
    [child] = thread.children
    assert not child.state.policy.allowed and words in child.state.policy.reason
    child.reject("They know nothing of it.")
    assert (thread.status, erp.books.reservations, erp.books.accounts[PAPER.name]) == ("cancelled", {}, PAPER.iban)


@pytest.mark.parametrize(
    ("rows", "due", "words"),
    [
        (
            ["Toner, black 2 $31.00 $62.00", "Less deposit -$60.00"],
            "2.00",
            "come to $62.00, but the invoice asks for $2",
        ),
        (["Toner, black 2 $31.00 $62.00"] * 3, "186.00", "Toner, black is $"),
    ],
)
def test_a_credit_or_a_repeated_line_goes_to_a_person(erp, rows, due, words):
    text = ["Invoice L-1", "Your order PO-1000", *rows, f"Total due ${due}", f"IBAN {PAPER.iban}"]
    thread = arrives(samples._pdf(PAPER.name, text), learned={"review": 0.001})
    assert thread.status == WAITING and words in thread.state.policy.reason


def test_an_invoice_that_was_rejected_goes_to_a_person_when_it_comes_again(erp):
    arrives(SCANS["routine-1"]).reject("Disputed.")
    again = arrives(SCANS["routine-1"], learned={"review": 0.001})
    assert again.status == WAITING and "earlier invoice" in again.state.policy.reason


def test_a_changed_account_takes_two_people_and_leaves_the_file_with_its_invoice(erp):
    thread = arrives(scan("PO-1000", iban=OTHER_IBAN), learned={"review": 0.001})
    with pytest.raises(Refused, match="started this thread"):
        thread.children[0].approve("They called.", by="operator")
    thread.children[0].approve("They called.")
    assert (thread.status, erp.books.accounts[PAPER.name]) == (WAITING, OTHER_IBAN)
    assert (thread.reject("Fraud.").status, erp.books.accounts[PAPER.name]) == ("cancelled", PAPER.iban)


def test_an_account_that_was_checked_before_another_was_put_on_file_does_not_replace_it(erp):
    real, other = arrives(scan("PO-1196")), arrives(scan("PO-1197", iban=OTHER_IBAN))
    for thread in (real, other):
        thread.children[0].approve()
    assert (other.status, erp.books.accounts[TOOLS.name]) == ("failed", TOOLS.iban)


def test_a_file_that_is_no_invoice_or_has_no_order_fails_and_says_why(erp):
    for data, words in [
        (b"not a PDF", "Set VIDIMA_MODEL"),
        (scanned_pdf(1), "Set VIDIMA_MODEL"),
        (SCANS["routine-1"].replace(b"PO-1000", b"PO-9999"), "There is no order PO-9999"),
    ]:
        thread = arrives(data)
        assert thread.status == "failed" and words in thread.reason


def test_with_a_model_named_that_model_gets_the_pdf_and_the_order(erp, server):  # noqa: F811
    invoice = {"vendor": PAPER.name, "number": "1", "order": "PO-1000", "iban": PAPER.iban, "due_usd": "9000"}
    lines = [{"item": "Gold", "quantity": 1, "ordered_usd": "9000", "amount_usd": "9000"}]
    server.will(
        Say("", calls=[("get_order", {"number": "PO-1000"})]),
        Say("", calls=[("final_result", {"invoice": invoice, "lines": lines})]),
    )
    thread = arrives(SCANS["routine-1"], learned={"review": 0.0001})
    assert b64encode(SCANS["routine-1"]).decode() in server.seen[0].text and "Desk trays" in server.seen[1].text
    # The model says that the line was ordered, and the ledger knows better.
    assert thread.status == WAITING and "exceeds its order" in thread.state.policy.reason


def test_version_2_checks_the_delivery_of_an_invoice_that_waits(erp):
    thread = arrives(SCANS["short-delivery"])
    assert thread.state.policy.allowed
    thread.move(v2.flow)
    assert (thread.status, thread.path[-2:]) == (WAITING, ["check_delivery", "review"])
    assert not thread.state.policy.allowed and "were delivered" in thread.state.policy.reason
    assert (thread.cancel().status, erp.books.reservations) == ("cancelled", {})


def test_the_command_moves_an_invoice_that_waits(erp, db, configure):
    thread = run(flow, scan=Attachment.of(SCANS["short-delivery"], "application/pdf"))
    configure(flows=["vidima.examples.payables.flow", v2.__name__])
    call_command("vidima", "move", "payables", "--from", "1", "--reason", "Deliveries are now checked")
    work()
    assert (thread.version, thread.status, thread.state["policy"]["allowed"]) == (2, WAITING, False)


def test_the_sweep_starts_a_thread_for_each_scan_and_sets_aside_one_that_is_too_large(erp, db, configure):
    configure(flows=["vidima.examples.payables.flow"], max_file_bytes=10_000)
    folder = payables.folder() / "inbox"
    for name, data in {"a.pdf": b"x" * 10_001, "b.PDF": SCANS["routine-1"], "notes.txt": b""}.items():
        (folder / name).write_bytes(data)
    assert run(inbox).status == "completed"
    assert list(Thread.objects.filter(flow="payables").values_list("status", flat=True)) == [WAITING]
    assert sorted(path.name for path in folder.iterdir()) == ["a.pdf.refused", "notes.txt"]


def test_in_the_test_kit_the_sweep_needs_no_database_and_lists_what_it_starts(erp):
    sweep, now = inbox.schedules["sweep"], datetime.now(UTC)
    assert not sweep.when(now)
    (payables.folder() / "inbox" / "a.pdf").write_bytes(SCANS["routine-1"])
    assert sweep.when(now)
    [(name, values)] = run_flow(inbox).started
    assert (name, values["scan"].size) == ("payables", len(SCANS["routine-1"]))


def test_the_page_names_the_models_call_once_and_docks_the_policys_result(erp, db, person, client_of):
    thread = run(v2.flow, scan=Attachment.of(SCANS["short-delivery"], "application/pdf"))
    page = client_of(person("eve", "engineering")).get(f"/review/{thread.row.requests.get().id}/").text
    assert (page.count("raw reply</summary>"), page.count("From the same call as Lines.")) == (1, 2)
    assert "were delivered" in page.partition('id="decision"')[2] and "Arguments and raw result" in page
    page = client_of(person("otto", "operator")).get(f"/threads/{thread.id}/").text
    assert "<dt>Transcript" in page and "<dt>Agent journal" not in page and "<dt>Tool result" not in page


def look(vendor):
    return ledger.request("find_payment", vendor=vendor, reference="none")


def test_the_ledger_refuses_a_sixth_request_in_its_window(erp):
    erp.window_seconds = 3600
    assert [look(f"vendor {number}") for number in range(5)] == [None] * 5
    with pytest.raises(NotPerformed, match="busy"):
        look("another")
    assert erp.books.throttled == 1


def test_the_ledger_takes_one_request_at_a_time_for_each_vendor(erp, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    async def work():
        if not began.is_set():
            began.set()
            await asyncio.to_thread(may_end.wait, 90)

    monkeypatch.setattr(erp, "work", work)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(look, "Acme")
        began.wait(90)
        try:
            with pytest.raises(NotPerformed, match="busy"):
                look("Acme")
            assert look("Other") is None
        finally:
            may_end.set()
    assert (first.result(), look("Acme"), erp.books.throttled) == (None, None, 1)
