"""A thread stores each message and each file once, and everything that reads it still gets the whole content."""

import random

import pytest
from django.db import connection
from pydantic_core import to_json

from audit.bundles import export_bundle
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from tests.audit.bundles.zips import files_of
from tests.audit.histories import ADMIN
from tests.harness import run
from tests.tampering import tampering
from tests.workflow.agents.desk import TASK, WAITING, Job
from vidima import END, START, Agent, Attachment, Flow, Input, Message, Price, Replace, StandIn, State, ToolCall, tool
from workflow.errors import Refused, Unverified
from workflow.models import Blob
from workflow.signing.keys import keyring
from workflow.simulation.recordings import abridged, in_full, recorded
from workflow.store import blobs, files
from workflow.web.views.dashboard import previews

pytestmark = pytest.mark.usefixtures("db")
PRICE = Price(input="1", output="1")


def page(number: int) -> str:
    return f"Page {number} says this. " * 100


class Reader(StandIn):
    def __init__(self, turns):
        super().__init__("reader", price=PRICE)
        self.turns, self.asked = turns, []

    def answer(self, conversation):
        self.asked.append(to_json(conversation.messages))
        if (turn := len(conversation.messages) // 2) == self.turns:
            return Message(role="assistant", text="Done.")
        call = ToolCall(tool="page", arguments={"number": turn})
        return Message(role="assistant", text=f"Thought {turn} is this. " * 20, tool_calls=(call,))


def read_pages(turns, *, approval=False):
    model = Reader(turns)
    flow = Flow(f"reading_{turns}", Job)
    agent = Agent(flow, "reader", TASK, values=lambda job: {}, answer=Job.answer, model=model, max_turns=turns + 1)
    agent.idempotent(tool(version="1")(page), approval=approval)
    flow.chain(START, agent.start)
    agent.then(END)
    thread = run(flow)
    while thread.status == WAITING:
        thread.decide()
    assert thread.status == "completed"
    return thread, model, flow


def copies(thread, text):
    return sum(body.count(text) for body in blobs.stored_bodies(thread.id).values())


@pytest.mark.parametrize("approval", [False, True])
def test_each_message_is_stored_once_and_each_request_reads_back_whole(approval, tmp_path):
    thread, model, _ = read_pages(9, approval=approval)
    for turn in range(9):
        assert copies(thread, page(turn).encode()) == copies(thread, b"Thought %d is this. " % turn * 20) == 1
    requests = [blobs.read_json(thread.id, call.request_ref) for call in thread.calls() if call.kind == "model"]
    assert [to_json(request["messages"]) for request in requests] == model.asked
    for opened in thread.events("gate.opened")[-1:]:
        (transcript,) = opened.data["manifest"]["evidence"]
        (origin,) = transcript["origins"]
        assert [origin["call"], *origin["later_calls"]] == list(range(1, 18, 2))
        assert len(blobs.read_json(thread.id, transcript["ref"])) == 18

    export_bundle(thread.id, tmp_path / "whole.zip", ADMIN)
    verify_bundle(tmp_path / "whole.zip", keyring().trusted)
    assert "Page 3 says this" in files_of(tmp_path / "whole.zip")["report.html"].decode()
    erase_thread(thread.id, ADMIN, reason="asked")
    assert list(blobs.stored_bodies(thread.id).values()) == [b"asked"]
    verify_thread(thread.id)


def test_ten_times_the_turns_store_about_ten_times_the_content():
    few, many = (blobs.content_of(read_pages(turns)[0].id) for turns in (4, 40))
    assert many.size <= 13 * few.size
    assert many.blobs <= 13 * few.blobs


@pytest.mark.parametrize(
    ("change", "fault"), [(lambda rows: rows.delete(), "is missing"), (lambda rows: rows.update(body=b"x"), "altered")]
)
def test_a_damaged_message_is_found(change, fault, tmp_path):
    thread, _, _ = read_pages(5)
    with tampering(connection):
        change(Blob.objects.filter(body=page(0).encode()))
    with pytest.raises(Unverified, match=fault):
        verify_thread(thread.id)
    with pytest.raises(Unverified, match=fault):
        blobs.read(thread.id, thread.calls()[-1].request_ref)
    with pytest.raises(Refused, match=fault):
        export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)


def test_a_long_conversation_replays_and_its_recordings_hold_each_message_once():
    thread, _, flow = read_pages(9)
    transcript = transcript_of(thread.id)
    assert replay(transcript, flow).difference is None
    whole = [recorded(transcript, call) for call in transcript.calls.values() if call.kind == "model"]
    short = list(abridged(whole))
    assert to_json(short).count(page(0).encode()) == 1
    assert list(in_full(short)) == whole


class Claim(State):
    receipt: Input[Attachment]
    title: Input[str]
    checked: Replace[Attachment]


def test_a_file_is_one_blob_of_its_own_bytes():
    flow, data = Flow("claim", Claim), random.Random(1).randbytes(30_000)

    @flow.recorded(writes=[Claim.checked])
    def look(claim, ctx):
        ctx.ask(TASK, {}, model=StandIn("eyes", lambda *_: "Fine.", price=PRICE), attachments=[claim.receipt])
        return Claim.checked.set(claim.receipt)

    gate = flow.gate("review", subject=Claim.checked, evidence=[Claim.receipt])
    flow.chain(START, look, gate)
    flow.outcomes(gate, approved=END, rejected=END)
    thread = run(flow, receipt=Attachment.of(data, "image/png"), title="Taxi")
    assert thread.status == WAITING
    assert blobs.content_of(thread.id).size < len(data) + 3000
    assert files.read(thread.id, thread.state["checked"]["sha256"]).open().read() == data
    assert previews([thread.row]) == {thread.id: "image/png · Taxi"}
