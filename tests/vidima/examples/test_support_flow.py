import json
import re
import socket
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

import vidima
from tests.harness import Handle, pass_time, run, work
from vidima import Budget, Price, StandIn
from vidima.examples import support
from vidima.examples.services import client
from vidima.examples.support import flow
from vidima.examples.support.stand_in import respond
from vidima.examples.support.state import Reply
from workflow.money import from_nanos

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("service")]

TWICE = "The garage charged me twice, $45 each time."
EXPIRY = "How do I renew a card that expires soon?"
WAITING = "waiting_for_human_review"


def paid():
    return [payment["amount_usd"] for payment in client.ledgers()["payments"]]


def mailed():
    return [mail["text"] for mail in client.ledgers()["mail"]]


def script_drafts(monkeypatch, *texts):
    """Gives these drafts in turn, and returns the prompts that asked for them."""
    prompts = []

    def scripted(name, prompt):
        if name != "draft":
            return respond(name, prompt)
        prompts.append(prompt)
        return Reply(text=texts[len(prompts) - 1], citations=["help/card-expiry"]).model_dump_json()

    monkeypatch.setattr(support, "STAND_IN", StandIn("scripted", scripted, price=Price(input="1", output="1")))
    return prompts


def test_a_plain_question_is_answered_without_a_person():
    thread = run(flow, text=EXPIRY)
    assert (thread.status, thread.facts) == ("completed", {"intent": "card"})
    assert thread.path == ["classify_intent", "retrieve_context", "draft_answer", "policy_check", "send_reply"]
    assert (paid(), mailed()) == ([], [thread.state["reply"]["text"]])


def test_a_refund_is_changed_approved_and_paid_once():
    thread = run(flow, text=TWICE)
    thread.decide("changes", comment="Refund $20.")
    assert (thread.status, paid(), mailed()) == (WAITING, [], [])
    thread.decide("approved")
    assert (thread.status, paid()) == ("completed", ["20.00"])
    assert ["refunded $20.00" in text for text in mailed()] == [True]
    assert Decimal(thread.facts["refunded_usd"]) == 20


def test_a_draft_that_a_reviewer_asked_for_is_never_sent_unseen():
    thread = run(flow, text="The $12 fee on my cash withdrawal is an error.")
    thread.decide("changes", comment="No refund.")
    assert (thread.state["policy"]["flags"], thread.status, mailed()) == ([], WAITING, [])


def test_an_approved_reply_without_a_refund_pays_nothing():
    thread = run(flow, text="My card was stolen.")
    thread.decide("approved")
    assert (thread.status, paid(), len(mailed())) == ("completed", [], 1)


def test_a_rejected_reply_does_nothing():
    thread = run(flow, text=TWICE)
    thread.decide("rejected", comment="It is only a hold.")
    assert (thread.status, paid(), mailed()) == ("completed", [], [])


def test_an_edit_is_checked_again_and_is_what_gets_paid():
    thread = run(flow, text="The garage charged me twice, $500 each time.")
    assert not thread.state["policy"]["allowed"]
    thread.decide("edited", edit={**thread.state["reply"], "text": "We have refunded $50.", "refund_usd": "50"})
    assert (thread.status, thread.state["policy"]["allowed"]) == (WAITING, True)
    thread.decide("approved")
    assert (paid(), mailed()) == (["50.00"], ["We have refunded $50."])


def test_the_budget_has_room_for_many_rounds_of_changes():
    thread = run(flow, text=TWICE + " Sort it out." * 300)
    for _ in range(5):
        thread.decide("changes", comment="Try again.")
    assert (thread.status, len(thread.steps("draft_answer"))) == (WAITING, 6)


def test_a_draft_that_breaks_a_rule_is_written_again(monkeypatch):
    prompts = script_drafts(monkeypatch, " ", "We guarantee it.", "Choose Renew.")
    assert run(flow, text=EXPIRY).status == "completed"
    assert "> The reply makes a promise." in prompts[2]
    assert mailed() == ["Choose Renew."]


def test_after_three_bad_drafts_a_person_takes_over(monkeypatch):
    prompts = script_drafts(monkeypatch, *["Send us your PIN."] * 3)
    thread = run(flow, text=EXPIRY)
    assert (thread.status, len(prompts), thread.state["policy"]["allowed"], mailed()) == (WAITING, 3, False, [])


@pytest.mark.parametrize("text", ["?", "銀行 🏦", "{{ 1 / 0 }}", EXPIRY + " card" * 50_000], ids=lambda text: text[:10])
def test_a_message_that_cannot_be_answered_safely_goes_to_a_person(text):
    assert run(flow, text=text).status == WAITING


def test_no_refund_is_announced_when_the_service_is_down(monkeypatch):
    thread = run(flow, text=TWICE)
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        patch.setenv("VIDIMA_EXAMPLE_SERVICES_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        thread.decide("approved")
    assert (thread.status, paid(), mailed()) == ("failed", [], [])
    assert "cannot be reached" in thread.reason


@pytest.mark.parametrize(
    ("text", "performed", "status", "payments"),
    [
        (TWICE, True, "completed", ["45.00"]),
        (TWICE, False, "waiting_for_reconciliation", []),
        ("My card was stolen.", False, "completed", []),
    ],
)
def test_the_ledger_settles_what_it_can_after_a_worker_dies_in_the_refund(text, performed, status, payments):
    thread = run(flow, text=text)
    thread.answer("approved")
    worker = thread.claim(flow)
    if performed:
        worker.perform()
    pass_time(minutes=5)
    work()
    assert (thread.status, paid()) == (status, payments)


class ChatServer(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        draft = {"text": "We have refunded $18.40.", "refund_usd": 18.4, "citations": ["help/charged-twice"]}
        message = {
            "role": "assistant",
            "content": json.dumps(draft if "## Article" in prompt else {"intent": "refund"}),
        }
        completion = {
            "id": "1",
            "object": "chat.completion",
            "created": 1,
            "model": "small",
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(completion).encode())


def test_a_configured_model_replaces_the_stand_in(configure):
    with HTTPServer(("127.0.0.1", 0), ChatServer) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        configure(model="small", model_url=f"http://127.0.0.1:{server.server_port}/v1", model_price="1,1")
        thread = run(flow, text=TWICE)
        server.shutdown()
    thread.decide("approved")
    assert (paid(), mailed()) == (["18.40"], ["We have refunded $18.40."])


def test_a_low_budget_takes_the_cheap_path_and_the_page_says_why(person, client_of):
    thread = Handle(vidima.start(flow, {"text": EXPIRY}, budget=Budget(usd="0.007")))
    work()
    assert thread.path == ["classify_intent", "retrieve_context", "draft_answer", "quote_article", "human_review"]
    assert [call.name for call in thread.calls() if call.kind == "model"] == ["classify"]
    page = client_of(person("oli", "operator")).get(f"/threads/{thread.id}/").text
    assert re.search(r"over budget: support-responder may cost \$0\.\d+, and the budget has \$0\.\d+ left", page)
    thread.decide("approved")
    assert [thread.state["passages"][0]["text"] in text for text in mailed()] == [True]


def test_a_budget_that_runs_out_on_a_redraft_keeps_the_draft():
    first = run(flow, text=TWICE).calls()
    just_enough = from_nanos(first[0].cost_nanos + first[-1].reserved_nanos)
    thread = Handle(vidima.start(flow, {"text": TWICE}, budget=Budget(usd=just_enough)))
    work()
    draft = thread.state["reply"]
    thread.decide("changes", comment="Refund $20.")
    assert (thread.path[-2:], thread.state["reply"]) == (["quote_article", "human_review"], draft)
