import json
import math
from functools import partial

import pytest
from pydantic_core import core_schema

from tests import harness
from tests.vidima.api.callers import problem
from tests.workflow.web.refunds import Refunds, moved_on
from vidima import END, START, Append, Fatal, Flow, Input, Patch, State
from workflow import serializers
from workflow.models import Blob, Event, Thread
from workflow.runtime.registry import add_flow

CLAIM = {"flow": "refunds", "input": {"text": "charged twice", "amount_usd": 19.99}}


def test_a_thread_is_started_and_read_back_as_the_command_line_shows_it(operator, refunds):
    response = operator.post("threads", CLAIM)
    thread = Thread.objects.get()
    assert (response.status_code, response.json()) == (201, serializers.summary(thread))
    assert thread.started_by_name == "otto"
    moved_on(thread.id)
    details = operator.get(response["Location"]).json()
    assert details == serializers.details(Thread.objects.get())
    assert (details["status"], details["state"]["amount_usd"]) == ("waiting_for_human_review", "19.99")


def test_a_repeated_key_returns_the_first_thread_however_the_json_is_laid_out(operator, refunds):
    first = operator.post("threads", CLAIM, key="order-7")
    relaid = b'{ "input": {"amount_usd": 19.99, "text": "charged twice"},\n"flow": "refunds" }'
    again = operator.post("threads", relaid, key="order-7")
    assert (first.status_code, again.status_code, again.json()["id"]) == (201, 200, first.json()["id"])
    assert Thread.objects.count() == 1


def test_a_key_with_other_inputs_is_refused_within_its_flow(operator, refunds):
    Refunds("other")
    first = operator.post("threads", CLAIM, key="order-7").json()["id"]
    assert first in problem(operator.post("threads", CLAIM | {"input": {"text": "something else"}}, key="order-7"), 409)
    assert Thread.objects.count() == 1
    assert operator.post("threads", CLAIM | {"flow": "other"}, key="order-7").status_code == 201


def test_a_key_holds_for_every_account_and_is_not_spent_by_a_refusal(operator, caller, refunds):
    problem(operator.post("threads", {"flow": "refunds"}, key="7"), 422)
    assert "only ASCII" in operator.post("threads", CLAIM, key="Müller-7").text
    statuses = [each.post("threads", CLAIM, key="7").status_code for each in (operator, caller("olga", "operator"))]
    assert statuses == [201, 200]


def test_a_key_still_holds_once_its_threads_content_is_gone(operator, refunds):
    first = operator.post("threads", CLAIM, key="7").json()["id"]
    Blob.objects.filter(chain=first).delete()
    assert operator.post("threads", CLAIM, key="7").json()["id"] == first


def test_twenty_simultaneous_posts_with_one_key_make_one_thread(operator, refunds):
    responses = harness.in_parallel(*[partial(operator.post, "threads", CLAIM, key="order-7")] * 20)
    assert sorted(response.status_code for response in responses) == [200] * 19 + [201]
    assert {response.json()["id"] for response in responses} == {str(Thread.objects.get().id)}


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (
            {"flow": "refunds", "input": {"amount_usd": "lots", "txt": ""}},
            {"input.text", "input.amount_usd", "input.txt"},
        ),
        ({"flow": "refund"}, {"flow"}),
        ({"flow": "refunds", "inputs": {}}, {"inputs"}),
        ([], {"body"}),
        (None, {"body"}),
    ],
)
def test_values_that_do_not_fit_are_named(operator, refunds, body, fields):
    response = operator.post("threads", body)
    problem(response, 422)
    assert {error["field"] for error in response.json()["errors"]} == fields
    assert not Thread.objects.exists()


@pytest.mark.parametrize(
    "body", [b"{", b"\xff", b"[" * 100_000, b'{"flow": "\\ud800"}', b'{"flow": NaN}'], ids=lambda body: str(body[:12])
)
def test_a_body_that_is_not_json_is_refused(operator, body):
    assert "not JSON" in problem(operator.post("threads", body), 400)


def test_any_text_comes_back_unchanged(operator, refunds):
    text = "nul \x00, 🙂, \u202e <b>"
    thread = operator.post("threads", {"flow": "refunds", "input": {"text": text}}).json()["id"]
    assert operator.get(f"threads/{thread}").json()["state"]["text"] == text
    assert operator.post(f"threads/{thread}/cancel", {"reason": text}).json()["status"] == "cancelled"


def test_pages_hold_each_thread_once_while_others_arrive(operator, refunds):
    started = [str(refunds.start()) for _ in range(5)]
    Thread.objects.filter(id__in=started[1:4]).update(created_at=Thread.objects.get(id=started[1]).created_at)
    Refunds("other").start()
    pages = []
    for page in operator.pages("threads?flow=refunds&status=running&limit=2"):
        pages.append([thread["id"] for thread in page])
        refunds.start()
    newest_first = [started[4], *sorted(started[1:4], reverse=True), started[0]]
    assert pages == [newest_first[:2], newest_first[2:4], newest_first[4:]]


def test_steps_come_in_pages(operator, refunds):
    pages = operator.pages(f"threads/{refunds.waiting().thread_id}/steps?limit=1")
    assert [[step["node"] for step in page] for page in pages] == [["draft"], ["sign_off"]]


def test_a_failed_thread_is_retried_and_an_ended_one_cannot_be_cancelled(operator):
    flow, faults = Flow("shaky", Parcel), [Fatal("not yet")]

    @flow.pure()
    def work(state, ctx):
        if faults:
            raise faults.pop()
        return Patch()

    flow.chain(START, work, END)
    thread = harness.run(flow)
    assert operator.post(f"threads/{thread.id}/retry").json()["status"] == "running"
    harness.work()
    assert thread.status == "completed"
    assert "already completed" in problem(operator.post(f"threads/{thread.id}/cancel", {"reason": "late"}), 409)


class Parcel(State):
    scans: Append[int]


def test_a_value_reaches_its_wait_once_for_a_key(operator):
    flow = Flow("parcel", Parcel)
    flow.chain(START, flow.wait("scanned", into=Parcel.scans), END)
    thread = harness.run(flow)
    address = f"threads/{thread.id}/waits/scanned"
    assert problem(operator.post(address, {"value": "seven"}), 422).startswith("value: ")
    assert "scanned" in problem(operator.post(f"threads/{thread.id}/waits/other", {"value": 7}), 409)
    assert [operator.post(address, {"value": 7}, key="scan-1").json()["is_new"] for _ in range(2)] == [True, False]
    harness.work()
    assert (thread.status, thread.state["scans"]) == ("completed", [7])


def test_a_flow_describes_its_inputs_and_nodes(operator, refunds):
    (flow,) = operator.get("flows").json()["items"]
    assert flow == operator.get("flows/refunds").json()
    schema = flow["input_schema"]
    assert (list(schema["properties"]), schema["required"]) == (["text", "amount_usd"], ["text"])
    assert "What the customer wrote." in json.dumps(schema)
    assert [node["name"] for node in flow["nodes"] if node["allow_api"]] == ["sign_off"]
    problem(operator.get("flows/nothing"), 404)


class Sku(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_plain_validator_function(cls, serialization=core_schema.to_string_ser_schema())


class Order(State):
    sku: Input[Sku]
    ceiling: Input[float] = Input(math.inf)
    scans: Append[int]


def test_a_type_without_a_schema_and_an_infinite_default_are_described_in_json(operator):
    flow = Flow("orders", Order)
    flow.chain(START, flow.wait("scanned", into=Order.scans), END)
    add_flow(flow)
    described = operator.get("flows/orders").json()["input_schema"]["properties"]
    assert (described["sku"], described["ceiling"]["default"]) == ({"title": "Sku"}, "Infinity")
    assert operator.post("threads", {"flow": "orders", "input": {"sku": "a", "ceiling": "Infinity"}}).status_code == 201


def test_what_anyone_reads_goes_on_record(operator, caller, refunds):
    thread_id = refunds.start()
    for reader in (operator, caller("audrey", "auditor")):
        assert reader.get(f"threads/{thread_id}").status_code == 200
    readings = Event.objects.filter(kind="content.read").order_by("seq")
    assert [each.data["thread"] for each in readings] == [str(thread_id)] * 2
    assert readings[0].actor_name != readings[1].actor_name == "audrey"


def test_a_start_takes_a_priority_and_a_repeat_keeps_it(operator, refunds):
    problem(operator.post("threads", CLAIM | {"priority": "urgent"}), 422)
    first = operator.post("threads", CLAIM | {"priority": "high"}, key="7")
    again, plain = operator.post("threads", CLAIM, key="7"), operator.post("threads", CLAIM)
    assert [each.json()["priority"] for each in (first, again, plain)] == ["high", "high", "normal"]
