"""Patches and forks on a database: races, verification, replay, bundles, erasure, pages and commands."""

import html
import json
import re

import pytest
from click.testing import CliRunner

from audit.bundles import export_bundle
from audit.events import Signer
from audit.index.check import check_index
from audit.index.update import catch_up
from audit.integrity.database import verify_database
from audit.replay import replay, transcript_of
from audit.retention import enforce, erase_thread, expire_thread, place_hold, release_hold, set_periods
from audit.verifier.bundle import verify_bundle
from audit.verifier.history import ThreadHistory
from review.models import ReviewRequest, UnknownOutcome
from tests import harness
from tests.harness import BEN, CY, Handle
from tests.workflow.repair.refunds import Refunds
from tests.workflow.repair.test_patches import shares
from vidima import END, START, Flow, Input, Patch, Refused, Replace, State, Workspace
from vidima.cli.repairs import fork_command, patch_command
from vidima.testing import run_flow
from workflow.actions import cancel_thread, retry_thread
from workflow.errors import Unverified
from workflow.machine import repairs
from workflow.models import Blob, Thread
from workflow.repairs import fork_thread, patch_thread
from workflow.runtime.registry import add_flow
from workflow.signing.keys import keyring
from workflow.worker import drive_thread

ADMIN = {"by": CY, "authenticated": "password", "reason": "A typing error"}
HELD = "waiting_for_reconciliation"


def fork(thread, step, values=None):
    forked = Handle(fork_thread(thread.id, step, values or {}, **ADMIN).id)
    harness.work()
    return forked


def patch(thread, values, **options):
    patch_thread(thread.id, values, **ADMIN, **options)
    if thread.status == "failed":
        retry_thread(thread.id, by=BEN, reason="Patched")
    harness.work()


def assert_sound(flow, tmp_path, *threads):
    verify_database()
    catch_up()
    check_index()
    for thread in threads:
        assert replay(transcript_of(thread.id), flow).difference is None
        export_bundle(thread.id, tmp_path / "bundle.zip", Signer.command())
        assert verify_bundle(tmp_path / "bundle.zip", keyring().trusted).history.seq == thread.seq


@pytest.mark.parametrize("order", ["approval first", "patch first", "together"])
def test_a_patch_against_an_approval_pays_nothing_unapproved(order, transactional_db):
    refunds = Refunds()
    thread = harness.run(refunds.flow, asked=40)
    (request,) = thread.requests()
    acts = [
        lambda: thread.answer("approved", request=request),
        lambda: patch_thread(thread.id, {"offer.usd": 900}, **ADMIN),
    ]
    if order == "together":
        approved, patched = harness.in_parallel(*acts)
    elif order == "patch first":
        (patched,), (approved,) = map(harness.in_parallel, reversed(acts))
    else:
        (approved,), (patched,) = map(harness.in_parallel, acts)
    assert isinstance(patched, list) and (isinstance(approved, Refused) or order != "patch first")
    harness.work()
    assert (thread.status, refunds.paid) == ("waiting_for_human_review", [])
    thread.decide()
    assert refunds.paid == [(900, "DE1")]
    verify_database()


def test_a_patch_is_refused_once_a_worker_has_taken_the_payment(db):
    refunds = Refunds()
    thread = harness.run(refunds.flow, asked=40)
    thread.answer("approved")
    worker = thread.claim(refunds.flow)
    with pytest.raises(Refused, match="is running pay"):
        patch_thread(thread.id, {"offer.usd": 900}, **ADMIN)
    worker.perform().commit()
    assert refunds.paid == [(40, "DE1")]


def test_a_fork_against_an_approval_pays_once(transactional_db):
    refunds = Refunds()
    source = harness.run(refunds.flow, asked=40)
    _, forked = harness.in_parallel(
        lambda: (source.answer("approved"), drive_thread(source.id)), lambda: fork_thread(source.id, 3, {}, **ADMIN)
    )
    harness.work()
    Handle(forked.id).decide()
    assert (source.status, Handle(forked.id).status, refunds.paid) == ("completed", HELD, [(40, "DE1")])


def test_a_source_and_its_fork_that_claim_a_payment_together_do_not_both_make_it(db):
    refunds = Refunds()
    threads = [source := harness.run(refunds.flow, asked=40), fork(source, 3)]
    for thread in threads:
        thread.answer("approved")
    for worker in [thread.claim(refunds.flow) for thread in threads]:
        worker.perform().commit()
    harness.work()
    assert ([thread.status for thread in threads], refunds.paid) == ([HELD, "completed"], [(40, "DE1")])


def test_patched_and_forked_threads_verify_replay_and_export(db, tmp_path):
    refunds = Refunds(wait=True)
    thread = harness.run(refunds.flow, asked=40)
    patch(thread, {"offer.usd": 50, "email": "nobody"})
    thread.decide()
    patch(thread, {"iban": "closed"})
    thread.decide()
    patch(thread, {"notes": ["Called the bank"]})
    harness.pass_time(days=20_000)
    harness.work()
    assert thread.status == "failed"
    patch_thread(thread.id, {"iban": "DE2"}, **ADMIN)
    assert_sound(refunds.flow, tmp_path, thread)
    patch(thread, {"email": "ada@example.org"})
    thread.decide()
    forked = fork(thread, thread.steps("pay")[-1].number, {"offer.usd": 60})
    forked.decide()
    forked.settle("run_again", acknowledged=True)
    assert (thread.status, forked.status, refunds.paid) == ("completed", "completed", [(50, "DE2"), (60, "DE2")])
    assert_sound(refunds.flow, tmp_path, thread, forked)

    Thread.objects.filter(id=forked.id).update(family=None)
    with pytest.raises(Unverified, match="`family`"):
        verify_database()


def test_a_patched_route_and_item_replay(db, tmp_path):
    thread = harness.run(flow := shares(), given=[2, 0, 3])
    patch(thread, {"divisor": 1})
    patch(thread, {"lines.1": 5}, step=thread.steps("divide")[1].number)
    assert thread.state["shares"] == [30, 12, 20]
    assert_sound(flow, tmp_path, thread, fork(thread, 1, {"divisor": 2, "given": [6]}))


def test_the_verifier_wants_a_signed_event_for_each_patch_step():
    thread = run_flow(Refunds().flow, {"asked": 40})
    thread._simulation.act(lambda state: repairs._add_step(state, state.branches[""], state.thread.input_ref, CY))
    history = ThreadHistory(thread.events[0].chain, {}, thread._flow.graph)
    with pytest.raises(Unverified, match="no signed event"):
        for event in thread.events:
            history.add(event)


def test_a_fork_does_not_repeat_what_the_child_of_its_source_paid(db):
    refunds, flow = Refunds(), Flow("desk", State)
    flow.chain(START, flow.call("refund", refunds.flow, inputs=lambda state: {"asked": 40}), END)
    add_flow(refunds.flow)
    source = harness.run(flow)
    first, second = (Handle(Thread.objects.get(parent_id=each.id).id) for each in (source, fork(source, 1)))
    for refused in (lambda: fork(first, 1), lambda: patch(source, {"any": 1})):
        with pytest.raises(Refused, match=str(source.id) + "|" + str(first.id)):
            refused()
    second.decide()
    first.decide()
    assert (first.status, second.status, refunds.paid) == (HELD, "completed", [(40, "DE1")])


class Notes(State):
    text: Input[str]
    commit: Replace[str] = Replace("")


def test_a_fork_gets_the_files_and_erasing_its_source_erases_it(db, configure, tmp_path):
    configure(workspaces=tmp_path)
    flow, read = Flow("notes", Notes), []

    @flow.pure(writes=[Notes.commit])
    def write(state, ctx):
        with Workspace(ctx) as workspace:
            (workspace.path / "notes.txt").write_text(state.text)
            return Notes.commit.set(workspace.commit("Notes"))

    @flow.pure()
    def look(state, ctx):
        with Workspace(ctx, at=state.commit) as workspace:
            return read.append((workspace.path / "notes.txt").read_text()) or Patch()

    review = flow.gate("review", subject=Notes.text)
    flow.chain(START, write, look, review)
    flow.outcomes(review, approved=END, rejected=END)
    source = harness.run(flow, text="a secret")
    source.decide()
    forked = fork(source, 2)
    with pytest.raises(Refused, match=f"{forked.id}.*not ended"):
        erase_thread(source.id, Signer.command(), reason="Asked for")
    cancel_thread(forked.id, by=BEN, reason="Enough")
    erase_thread(source.id, Signer.command(), reason="Asked for")
    assert read == ["a secret"] * 2 and not list(tmp_path.iterdir())
    assert not any(b"secret" in bytes(blob.body) for blob in Blob.objects.all())
    with pytest.raises(Refused, match="was erased"):
        fork(source, 2)
    expire_thread(source.id, Signer.command(), days=0)
    verify_database()


def test_a_source_does_not_expire_while_its_fork_could_repeat_its_payment(db):
    source = harness.run(Refunds().flow, asked=40)
    source.decide()
    forked = fork(source, 3)
    set_periods("refunds", Signer.command(), content_days=0, metadata_days=0)
    ((_, refusal),) = enforce(Signer.command())
    assert "can still run" in refusal and source.erased_at and not forked.erased_at
    forked.decide()
    assert forked.status == HELD


def test_erasing_a_source_that_a_period_has_erased_still_erases_its_fork(db):
    source = harness.run(Refunds().flow, asked=40)
    source.decide("rejected", comment="No")
    forked = fork(source, 3)
    set_periods("refunds", Signer.command(), content_days=0)
    list(enforce(Signer.command()))
    forked.decide("rejected", comment="No")
    assert source.erased_at and not forked.erased_at
    place_hold(source.id, Signer.command(), reason="A claim")
    with pytest.raises(Refused, match="on legal hold"):
        erase_thread(source.id, Signer.command(), reason="Asked for")
    release_hold(source.id, Signer.command(), reason="Settled")
    erase_thread(source.id, Signer.command(), reason="Asked for")
    assert forked.erased_at
    with pytest.raises(Refused, match="already been erased"):
        erase_thread(source.id, Signer.command(), reason="Asked again")


def test_an_admin_is_shown_the_payment_that_a_fork_would_repeat_and_must_acknowledge_it(db, person, client_of):
    source = harness.run((refunds := Refunds()).flow, asked=40)
    source.decide()
    forked = fork(source, 3)
    forked.decide()
    client, url = client_of(person("alma", "admin")), f"/reconcile/{UnknownOutcome.objects.get().id}/"
    page = client.get(url).text
    assert "Another thread has already done this" in page and f"/threads/{source.id}/steps/4/" in page

    answer = {"_answer": "run_again", "_reason": "Not under its key", "_late_results": "0"}
    assert "Acknowledge that running it repeats it" in client.post(url, answer).text
    client.post(url, answer | {"_acknowledged": "on"})
    harness.work()
    assert len(refunds.paid) == 2


def test_a_request_that_a_patch_withdrew_leads_to_the_new_one(db, person, client_of):
    thread = harness.run(Refunds().flow, asked=40)
    patch(thread, {"offer.usd": 30})
    old, new = ReviewRequest.objects.order_by("seq")
    page = client_of(person("rita", "reviewer")).get(f"/review/{old.id}/").text
    assert "has asked again" in page and f"/review/{new.id}/" in page


def confirm(client, url, page, reason="A typing error"):
    previewed = html.unescape(re.search(r'name="_previewed" value="([^"]*)"', page.text)[1])
    return client.post(url, {"_previewed": previewed, "reason": reason}, follow=True)


def test_an_admin_previews_and_confirms_and_an_auditor_sees_both(person, client_of):
    admin, auditor = client_of(person("ann", "admin")), client_of(person("abe", "auditor"))
    thread = harness.run(Refunds().flow, asked=40)
    base = f"/threads/{thread.id}/"
    assert f"{base}patch/" in admin.get(base).text and f"{base}patch/" not in auditor.get(base).text
    assert "field-offer" in (fields := admin.get(f"{base}patch/").text) and "field-asked" not in fields

    url = f"{base}patch/?field=offer"
    assert admin.post(url, {"offer.text": "Sorry", "offer.usd": "-1"}).status_code == 422
    stale = admin.post(url, {"offer.text": "<b>Hi</b>", "offer.usd": "40"})
    assert "&lt;b&gt;" in stale.text and "new request at review" in stale.text and thread.step_count == 3
    thread.answer("approved")
    again = confirm(admin, url, stale)
    assert "changed since the preview" in again.text and "approval at review no longer counts" in again.text
    assert "needs a reason" in confirm(admin, url, again, reason=" ").text
    assert "The state is patched" in confirm(admin, url, again).text
    harness.work()
    assert (thread.state["offer"]["text"], thread.current_nodes) == ("<b>Hi</b>", ["review"])

    patch(thread, {"iban": "XX9", "email": "unseen@example.com"})
    request = ReviewRequest.objects.waiting().get()
    shown = client_of(person("rita", "reviewer")).get(f"/review/{request.id}/").text
    assert "XX9" in shown and "A typing error" in shown and "unseen@" not in shown

    assert "step-3" in admin.get(f"{base}fork/").text
    url = f"{base}fork/?step=1&field=asked"
    preview = admin.post(url, {"asked": "70"})
    assert "Started as a fork" in confirm(admin, url, preview).text
    assert "no second fork" in confirm(admin, url, preview).text
    harness.work()
    forked = Handle(Thread.objects.exclude(id=thread.id).get().id)
    assert forked.state["offer"]["usd"] == 70

    story, other = (auditor.get(f"/audit/threads/{each.id}/").text for each in (thread, forked))
    assert all(words in story for words in ("State patched", "A typing error", str(forked.id)))
    assert "Started as a fork" in other and str(thread.id) in other and "Invalid signature" not in story + other
    for number in range(1, thread.step_count + 1):
        assert admin.get(f"{base}steps/{number}/").status_code == 200
    for move in thread.moves:
        assert auditor.get(f"/audit/threads/{thread.id}/branches/{move.seq}/").status_code == 200
    assert auditor.get("/audit/paths/").status_code == 200


def test_the_commands(db, monkeypatch):
    monkeypatch.setattr("vidima.cli.base.join_site", lambda: None)
    thread, run = harness.run(Refunds().flow, asked=40), CliRunner().invoke
    offer = [str(thread.id), "--set", f"offer={json.dumps({'text': 'Hi', 'usd': 5})}"]
    assert re.search(r"offer.usd +was +40\n +becomes +5\n", run(patch_command, [*offer, "--dry-run"]).stdout)
    assert thread.step_count == 3
    assert "Give --reason" in run(patch_command, offer).stderr
    assert "double quotes" in run(patch_command, [str(thread.id), "--set", "iban=DE2", "--reason", "x"]).stderr
    assert run(patch_command, [*offer, "--reason", "Too much"]).stdout == "running\n"
    forked = Handle(run(fork_command, [str(thread.id), "--from-step", "2", "--reason", "Again"]).stdout.strip())
    harness.work()
    assert (thread.state["offer"]["usd"], forked.state["offer"]["usd"], forked.path) == (5, 40, ["check", "review"])


@pytest.mark.sqlite
def test_a_patch_after_a_node_has_replaced_an_edited_subject_verifies(db):
    class Claim(State):
        usd: Replace[int]
        note: Replace[str] = Replace("")

    flow, faults = Flow("claims", Claim), []
    propose = flow.pure(name="propose", writes=[Claim.usd], max_visits=3)(
        lambda claim, ctx: Claim.usd.set(600 if ctx.visit == 1 else 100)
    )
    check = flow.pure(name="check", attempts=1)(lambda claim, ctx: 1 / faults.pop() if faults else Patch())
    review = flow.gate(
        "review", subject=Claim.usd, evidence=[Claim.note], editable=True, quorum=lambda claim: 1 + (claim.usd > 500)
    )
    flow.chain(START, propose, check, review)
    flow.outcomes(review, approved=END, changes=propose, rejected=END)
    thread = harness.run(flow)
    thread.decide("edited", edit=550)
    faults.append(0)
    thread.decide("changes", comment="Less", by=BEN)
    patch(thread, {"note": "Corrected"})
    thread.decide()
    assert thread.status == "completed"
    verify_database()
