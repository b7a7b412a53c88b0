"""Cancel, retry, pause and resume, from page and command."""

import getpass

import pytest

from tests.harness import run, start, work
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.workflow.machine.effects import around
from vidima import Fatal
from workflow.models import Event
from workflow.store import blobs

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def command(request):
    return request.getfixturevalue("vidima")


def on_record(kind):
    event = Event.objects.get(kind=kind)
    return event.actor_name, blobs.read_text(event.chain, event.data["reason_ref"])


def failed():
    return run(around("pure", Fatal("no stock"), fallback=False).flow)


def test_cancel(command):
    thread = start(around("pure").flow)
    assert command("cancel", thread.id, "--reason", "A duplicate").stdout == "cancelled\n"
    assert on_record("thread.cancelled") == (getpass.getuser(), "A duplicate")


def test_retry(command):
    thread = failed()
    assert command("retry", thread.id, "--reason", "Restocked").stdout == "running\n"
    work()
    assert (thread.status, on_record("thread.retried")) == ("completed", (getpass.getuser(), "Restocked"))


def test_pause_and_resume(command):
    thread = start(around("pure").flow)
    assert command("pause", "around", "--reason", "An outage").exit_code == 0
    work()
    assert thread.steps() == []
    assert command("resume", "around", "--reason", "Mended").exit_code == 0
    work()
    assert thread.status == "completed"
    assert (on_record("flow.paused")[1], on_record("flow.resumed")[1]) == ("An outage", "Mended")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["cancel", "THREAD", "--reason", "x"], "already completed"),
        (["cancel", "nonsense", "--reason", "x"], "no thread nonsense"),
        (["retry", "THREAD", "--reason", "x"], "has not failed"),
        (["pause", "around", "--reason", " "], "needs a reason"),
        (["pause", "other", "--reason", "x"], "no flow called"),
        (["resume", "around", "--reason", "x"], "not paused"),
    ],
)
def test_a_refusal_says_why(command, arguments, why):
    thread = run(around("pure").flow)
    result = command(*(thread.id if each == "THREAD" else each for each in arguments))
    assert result.exit_code == 1
    assert why in result.stderr


def test_the_page_offers_an_operator_what_is_possible_and_wants_a_reason(person, client_of):
    thread = failed()
    operator, auditor = client_of(person("otto", "operator")), client_of(person("audrey", "auditor"))
    page, cancel, retry = (f"/threads/{thread.id}/{end}" for end in ("", "cancel/", "retry/"))

    assert [url in operator.get(page).text for url in (cancel, retry)] == [True, True]
    assert retry not in auditor.get(page).text
    assert (operator.post(retry, {"reason": ""}).status_code, thread.status) == (422, "failed")
    assert operator.post(retry, {"reason": "Restocked"}).url == page
    assert on_record("thread.retried") == ("otto", "Restocked")
    assert "has not failed" in operator.post(retry, {"reason": "A second click"}).text
    assert [url in operator.get(page).text for url in (cancel, retry)] == [True, False]
