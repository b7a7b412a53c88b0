import json
from datetime import timedelta

import pytest
from django.urls import reverse

import vidima
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from tests.audit.histories import ADMIN
from tests.audit.retention.test_erasure import MARKER, places_with
from tests.harness import pass_time, run, start, work
from tests.vidima.api.callers import problem
from tests.vidima.callers.letters import WRITE, Letter, Typist, letters, replies, told
from vidima import END, START, Flow, Patch, Refused
from vidima.testing import InTurn, run_flow
from vidima.tokens import revoke_token
from workflow import following
from workflow.machine.enums import PROGRAM
from workflow.models import TextChunk, Thread
from workflow.runtime.registry import add_flow
from workflow.store import chunks, clock
from workflow.web import event_stream

pytestmark = pytest.mark.django_db(transaction=True)


def fail_once(ctx):
    if ctx.attempt == 1:
        raise ValueError("after the reply")


def test_text_is_a_draft_before_a_gate_and_is_no_part_of_the_record():
    flow = letters(Typist(["Dear ", "Ada\0\n"]), gated=True)
    thread = run(flow)
    thread.decide()
    events = list(vidima.events(thread.id))
    assert [(each.kind, each.node, each.status or each.text) for each in events if each.node] == [
        ("text", "write", "Dear "),
        ("text", "write", "Ada\0\n"),
        ("step.finished", "write", "completed"),
        ("gate.opened", "review", ""),
        ("gate.decided", "review", "approved"),
        ("step.finished", "review", "completed"),
    ]
    assert [each.draft for each in events if each.text] == [True, True]
    verify_thread(thread.id)
    assert replay(transcript_of(thread.id), flow).difference is None
    assert TextChunk.objects.count() == 2

    final = run(letters(Typist(["Hello"]), name="notes"))
    assert [each.draft for each in vidima.events(final.id) if each.text] == [False]


def test_text_that_may_go_to_the_gate_of_a_parent_or_a_child_is_a_draft():
    model, flow = Typist(["parent"], ["child"]), Flow("office", Letter)
    add_flow(child := letters(model))

    @flow.recorded()
    def brief(letter, ctx):
        ctx.ask(WRITE, {"to": letter.to}, model=model, stream=True)
        return Patch()

    call = flow.call("letter", child, inputs=lambda _: {}, into=lambda _: Patch(), writes=[])
    flow.chain(START, brief, call, END)
    run(flow)
    texts = [event for thread in Thread.objects.all() for event in vidima.events(thread.id) if event.text]
    assert {event.text: event.draft for event in texts} == {"parent": True, "child": True}


@pytest.mark.parametrize(
    ("model", "after", "expected"),
    [
        (lambda: Typist(["De", OSError()], ["Dear ", "Ada"]), None, ["De", "RESET", "Dear ", "Ada"]),
        (lambda: Typist(["Dear ", "Ada"]), fail_once, ["Dear ", "Ada", "RESET", "Dear Ada"]),
        (lambda: Typist(["Hm. "], final="Dear Ada"), None, ["Hm. ", "RESET", "Dear Ada"]),
        (lambda: Typist(["Dear"], final="Dear Ada"), None, ["Dear", " Ada"]),
    ],
    ids=["the call fails", "the node fails and reuses the reply", "the reply differs", "the reply is longer"],
)
def test_the_text_that_is_left_is_the_recorded_reply(model, after, expected):
    thread = run(letters(model(), after=after or (lambda ctx: None)))
    events = list(vidima.events(thread.id))
    assert told(events) == expected
    assert replies(events) == [vidima.result(thread.id).text] == ["Dear Ada"]


def test_a_worker_that_lost_its_lease_is_reset_once_and_adds_nothing():
    def be_replaced():
        pass_time(minutes=1)
        work()
        chunks.write(thread.id, 1, 2, b"late")

    thread = start(letters(Typist(["Old", be_replaced], ["New"]), gated=True))
    work()
    vidima.cancel(thread.id)
    assert told(vidima.events(thread.id)) == ["Old", "RESET", "New"]


@pytest.mark.parametrize("page_size", [1, 3, 200])
def test_every_cursor_goes_on_with_no_gap_and_no_repeat(page_size, monkeypatch):
    model, flow = Typist(["a", "b"], ["c"]), Flow("twice", Letter)

    @flow.recorded()
    def write(letter, ctx):
        for to in ("Ada", "Ben"):
            ctx.ask(WRITE, {"to": to}, model=model, stream=True)
        fail_once(ctx)
        return Patch()

    flow.chain(START, write, END)
    thread = run(flow)
    events = list(vidima.events(thread.id))
    assert told(events) == ["a", "b", "c", "RESET", "RESET", "ab", "c"]
    monkeypatch.setattr(following, "PAGE_SIZE", page_size)
    for index, cursor in enumerate([None, *(event.cursor for event in events)]):
        assert list(vidima.events(thread.id, after=cursor)) == events[index:]
    for bad in ("", "1.2", "-1.0.0", "9999.0.0", "1" * 30 + ".0.0", 7):
        with pytest.raises(Refused, match="cursor"):
            vidima.events(thread.id, after=bad)


def test_text_expires_and_is_erased():
    thread = run(letters(Typist(["Dear ", MARKER])))
    first = next(event for event in vidima.events(thread.id) if event.text)
    chunks.expire()
    assert told(vidima.events(thread.id, first.cursor)) == [MARKER]
    clock.shift += chunks.KEPT_FOR + timedelta(seconds=1)
    chunks.expire()
    assert (told(vidima.events(thread.id)), told(vidima.events(thread.id, first.cursor))) == ([], ["RESET"])
    assert not any(chunk.body for chunk in TextChunk.objects.all())

    erased = run(letters(Typist([MARKER]), name="notes"))
    for each in (thread, erased):
        erase_thread(each.id, ADMIN, reason="asked")
    assert not TextChunk.objects.exists() and told(vidima.events(erased.id)) == []
    assert not any(place.startswith("vidima_") for place in places_with(MARKER))  # tables; files need a scrub


def test_the_test_kit_shows_what_callers_are_left_with():
    flow = letters(Typist(), after=fail_once)
    assert run_flow(flow, script={WRITE: InTurn(OSError(), "Dear Ada")}).streamed == ["Dear Ada"]
    assert run_flow(flow, script={WRITE: "Dear Ada"}).streamed == ["Dear Ada"]


def messages(body):
    blocks = (block for block in body.decode().split("\n\n") if block.startswith("id"))
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]


def test_the_api_sends_the_same_events_and_goes_on_from_the_last_id(operator, client):
    thread = run(letters(Typist(["a\n\nevent: forged\r", "b"])))
    url, events = f"/api/v1/threads/{thread.id}/events", list(vidima.events(thread.id))

    def get(last):
        return client.get(url, headers={"Authorization": f"Bearer {operator.secret}", "Last-Event-ID": last})

    sent = messages(operator.get(url).getvalue())
    assert [(each["id"], each["event"], json.loads(each["data"])) for each in sent] == [
        (event.cursor, event.kind, event.as_json()) for event in events
    ]
    assert messages(get(sent[2]["id"]).getvalue()) == sent[3:]
    assert messages(operator.get(f"{url}?after={sent[3]['id']}").getvalue()) == sent[4:]
    assert get(sent[-1]["id"]).status_code == 204
    assert "cursor" in problem(get("x"), 422)


def test_an_open_stream_ends_when_its_reader_loses_access(operator, client_of, monkeypatch):
    monkeypatch.setattr(event_stream, "RECHECK_SECONDS", 0)
    thread = start(letters(Typist(["secret"])))
    kept, signed_out = client_of(operator.user), client_of(operator.user)
    page = reverse("vidima_workflow:text", args=[thread.id])
    responses = [kept.get(page), signed_out.get(page), operator.get(f"threads/{thread.id}/events")]
    streams = [iter(response) for response in responses]
    assert all(map(next, streams))
    signed_out.logout()
    revoke_token(operator.token, by=PROGRAM)
    work()
    assert [b"secret" in b"".join(stream) for stream in streams] == [True, False, False]


def test_the_page_shows_the_text_so_far_to_those_who_may_read_content(person, client_of):
    pages, readers = [], [client_of(person(role, role)) for role in ("operator", "metadata_auditor")]

    def look():
        url = reverse("vidima_workflow:thread", args=[thread.id])
        pages.extend(reader.get(url).text for reader in readers)

    thread = start(letters(Typist(["<b>Dear", " \u202eAda", look]), gated=True))
    work()
    assert "&lt;b&gt;Dear <mark" in pages[0] and "Draft, not approved" in pages[0]
    assert "Dear" not in pages[1] and "data-stream" not in pages[1]
