import json
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection

from audit.views.exports import TABLES
from tests.harness import Handle, pass_time, run, work
from tests.workflow.web.refunds import Refunds
from vidima import END, START, Flow, Input, State
from vidima.models import Message, Webhook
from vidima.testing import run_flow
from workflow.actions import cancel_thread
from workflow.machine.enums import PROGRAM
from workflow.models import Batch, Thread

pytestmark = pytest.mark.usefixtures("transactional_db")


class Memo(State):
    text: Input[str] = Input("a")


def two_gates():
    flow = Flow("memos", Memo)
    first = flow.gate("first", subject=Memo.text)
    second = flow.gate("second", subject=Memo.text, expires_after=timedelta(days=1))
    flow.chain(START, first)
    flow.outcomes(first, approved=second, rejected=END)
    flow.outcomes(second, approved=END, rejected=END, expired=END)
    return flow


def play(flow, acts, **values):
    thread = run(flow, **values)
    for act in acts:
        if act == "cancel":
            cancel_thread(thread.id, by=PROGRAM, reason="not needed")
        elif act == "expire":
            pass_time(days=2)
            work()
        else:
            thread.decide(act, comment="why")
    return thread


def test_the_outcome_is_how_the_last_gate_ended_and_an_upgrade_works_out_the_same(vidima):
    memos, refunds = two_gates(), Refunds().flow
    threads = [
        (play(memos, ["approved", "expire"]), "expired"),
        (play(memos, []), None),
        (play(memos, ["rejected"]), "rejected"),
        (play(memos, ["approved"]), None),
        (play(memos, ["approved", "cancel"]), None),
        (play(memos, ["approved", "rejected"]), "rejected"),
        (play(memos, ["approved", "approved"]), "approved"),
        (play(refunds, [], text="a", amount_usd=0), None),
        (play(refunds, ["changes"], text="a"), None),
        (play(refunds, ["changes", "approved"], text="a"), "approved"),
    ]
    expected = [outcome for _, outcome in threads]
    assert [thread.outcome for thread, _ in threads] == expected
    assert vidima("verify").exit_code == 0

    Thread.objects.update(outcome=None)
    assert "differs from the events in `outcome`" in vidima("verify").output
    migration = import_module("workflow.migrations.0003_keys_and_outcome")
    migration.fill_in_outcomes(apps, SimpleNamespace(connection=connection))
    assert [thread.outcome for thread, _ in threads] == expected


def test_a_rejected_thread_says_so_wherever_it_is_shown(vidima, caller, client_of):
    Refunds()
    Webhook.objects.create(url="https://example.test/", events=["thread.completed"], created_at="2026-01-01T00:00Z")
    start = ("start", "refunds", "--file", "-", "--key", "k")
    thread = Handle(vidima(*start, input="text\na\n").stdout.strip())
    work()
    thread.decide("rejected", comment="no")
    reader, batch = caller("abe", "operator", "auditor"), Batch.objects.get()
    pages = client_of(reader.user)

    as_json = [
        json.loads(vidima("list", "--json").stdout)[0],
        json.loads(vidima("show", thread.id, "--json").stdout),
        reader.get("threads").json()["items"][0],
        reader.get(f"threads/{thread.id}").json(),
        json.loads(Message.objects.get().body)["data"],
        json.loads(b"".join(pages.get(f"/batches/{batch.id}/results.jsonl").streaming_content)),
        {name: next(TABLES["threads"].rows([thread.id]))[name] for name in TABLES["threads"].columns},
    ]
    assert [(each["status"], each["outcome"]) for each in as_json] == [("completed", "rejected")] * len(as_json)
    assert vidima("list").stdout.splitlines()[1].split()[2:4] == ["completed", "rejected"]
    assert "Status  completed (rejected)" in vidima("show", thread.id).stdout
    assert "1 completed (rejected)" in vidima(*start, "--wait", input="text\na\n").stderr
    for address in ("/", f"/batches/{batch.id}/", "/audit/"):
        rows = pages.get(address, follow=True).text.split("<tbody>")[-1].partition("</tbody>")[0]
        assert "Rejected</span>" in rows and "Completed" not in rows, address
    page = pages.get(f"/threads/{thread.id}/").text
    assert "Rejected" in page.partition('id="status"')[2].partition("</div>")[0]
    assert 'Offer <span class="tag warn">not approved' in page


def test_the_kit_has_the_outcome():
    thread = run_flow(two_gates())
    assert (thread.outcome, thread.reject("no").outcome) == (None, "rejected")
