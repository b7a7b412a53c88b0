"""Pages and operations that show a little content beside an action also write to the access log."""

import pytest
from django.urls import reverse

from tests import harness
from tests.vidima.api.callers import Caller
from tests.workflow.web.refunds import Refunds
from vidima import END, START, Fatal, Flow, Input, State
from workflow.models import Event
from workflow.runtime.registry import add_flow

pytestmark = pytest.mark.sqlite

MARKER = "zebrafish"


class Note(State):
    text: Input[str]


def failing():
    flow = Flow("notes", Note, facts=[Note.text])

    @flow.pure()
    def look_up(note, ctx):
        raise Fatal(f"no account for {note.text}")

    flow.chain(START, look_up, END)
    return flow


def readers():
    return [*Event.objects.filter(kind="content.read").order_by("seq").values_list("actor_name", flat=True)]


def test_pages_that_show_why_a_thread_failed_or_a_reviewers_comment(person, client_of):
    thread, request = harness.run(failing(), text=MARKER), Refunds().waiting()
    harness.Handle(request.thread_id).decide("rejected", comment=MARKER)
    client = client_of(person("otto", "operator", "admin", "reviewer"))
    paths = [f"/threads/{thread.id}/{verb}/" for verb in ("cancel", "retry", "budget")]
    paths += [reverse("vidima_repairs:fork", args=[thread.id]), f"/review/{request.id}/standing/"]
    for count, path in enumerate(paths, start=1):
        assert MARKER in client.get(path).text
        assert len(readers()) == count, path


def test_a_repeated_start_a_retry_and_a_cancellation_through_the_api(person):
    add_flow(failing())
    olga, otto, oona, omar = (Caller(person(name, "operator")) for name in ("olga", "otto", "oona", "omar"))
    body = {"flow": "notes", "input": {"text": MARKER}}
    thread_id = olga.post("threads", body, key="7").json()["id"]
    harness.work()
    answers = [otto.post("threads", body, key="7"), oona.post(f"threads/{thread_id}/retry")]
    answers.append(omar.post(f"threads/{thread_id}/cancel"))
    assert all(MARKER in answer.text for answer in answers)
    assert readers() == ["otto", "oona", "omar"]
