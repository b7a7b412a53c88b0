import json
from decimal import Decimal

import pytest

import vidima as python
from audit.events import Signer
from audit.retention import erase_thread
from tests.harness import work
from vidima import END, START, Append, Flow, State
from vidima.testing import run_flow
from workflow.models import Delivery


@pytest.fixture
def thread(orders):
    """It has two values, and will take one."""
    thread = python.start(orders, {"text": "a"})
    for value in ("1.11", "7777.77"):
        python.send(thread, "payment", value)
    return thread


def test_a_value_that_no_wait_took_is_shown_until_it_is_erased(thread, vidima, caller, client_of):
    otto = caller("otto", "operator")

    def unread():
        shown = json.loads(vidima("show", thread, "--json").stdout)["unread"]
        assert otto.get(f"threads/{thread}").json()["unread"] == shown
        return [(each["wait"], each["value"]) for each in shown]

    def texts():
        return [vidima("show", thread).stdout, client_of(otto.user).get(f"/threads/{thread}/").text]

    assert unread() == [("payment", "1.11"), ("payment", "7777.77")]
    work()
    assert unread() == [("payment", "7777.77")]
    assert all("Unread" in text and "777.77" in text for text in texts())
    erase_thread(thread, Signer.command(), reason="asked")
    assert unread() == [("payment", None)]
    assert all("Unread" in text and "777.77" not in text for text in texts())


def test_a_role_without_content_sees_that_there_is_a_value_and_not_the_value(thread, person, client_of):
    page = client_of(person("meta", "metadata_auditor")).get(f"/threads/{thread}/").text
    assert "Unread values" in page and "777.77" not in page


def test_verify_finds_a_value_that_was_marked_as_taken(thread, vidima):
    work()
    assert vidima("verify").exit_code == 0
    Delivery.objects.filter(step=None).update(step=1)
    assert "differs from the events in `step`" in vidima("verify").output


def test_the_kit_shows_unread_values():
    class Paid(State):
        payments: Append[Decimal]

    flow = Flow("twice", Paid)
    flow.chain(START, *(flow.wait(name, into=Paid.payments) for name in ("first", "second")), END)
    thread = run_flow(flow).send("second", "2").send("second", "3")
    assert thread.unread == [("second", 2), ("second", 3)]
    assert (thread.send("first", 1).status, thread.unread) == ("completed", [("second", 3)])
