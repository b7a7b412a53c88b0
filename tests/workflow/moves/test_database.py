"""Upgrades and moves of stored threads: what runs, what verifies, and what people see."""

import re
from decimal import Decimal

import pytest
from click.testing import CliRunner
from pydantic import create_model

import vidima
from audit.bundles import export_bundle
from audit.events import Signer
from audit.index.check import check_index
from audit.index.update import catch_up
from audit.integrity.database import verify_database
from audit.models import Path
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from review.models import ReviewRequest
from tests.harness import ADA, BEN, in_parallel, pass_time, run, start, work
from tests.review.test_editable_members import drawn
from tests.workflow.moves.flows import Refund, migrating, refunds, state_with
from vidima import FlowError, Input, Replace
from vidima.cli import flows as commands
from vidima.cli import main
from workflow.errors import Unverified
from workflow.machine.attempts import claim
from workflow.machine.decisions import NotOpen
from workflow.models import Branch, Definition, Thread
from workflow.moves import Mover
from workflow.runtime import failpoints
from workflow.runtime.executor import worker_for
from workflow.runtime.registry import add_flow, flows, forget_added_flows
from workflow.signing.keys import keyring
from workflow.store.queries import register, register_all
from workflow.web.views import flows as pages

pytestmark = pytest.mark.django_db


def deploy(*versions):
    forget_added_flows()
    for flow in versions:
        add_flow(flow)
    register_all()
    return versions[-1]


def second(paid=None, state=None):
    flow = refunds("draft sanctions review deliver", 2, paid=paid, state=state)
    return migrating(flow, nodes={"send_it": "deliver", "review": "sanctions"})


def move(version=1):
    mover = Mover("refunds", version)
    return mover.move(list(mover.threads()), by=ADA, authenticated="password", reason="new checks")


def with_fee(default):
    refund = create_model("Refund", usd=(Decimal, ...), fee=(int, default))
    return state_with(refund=Replace[refund], tone=(Input[str], "plain"))


def check_record(thread, flow, tmp_path):
    verify_database()
    catch_up()
    check_index()
    assert replay(transcript_of(thread.id), flow).difference is None
    export_bundle(thread.id, path := tmp_path / f"{thread.id}.zip", Signer.command())
    return verify_bundle(path, keyring().trusted).history


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr(commands, "join_site", lambda: None)
    return lambda *arguments: CliRunner().invoke(main, arguments)


def test_a_field_and_a_member_with_defaults_need_no_version_and_no_command(tmp_path):
    paid, old = [], refunds()
    ended, waiting = run(old), run(old)
    ended.decide()
    new = deploy(refunds(state=with_fee(3), paid=paid))
    fresh = run(new)
    for thread in (waiting, fresh):
        thread.decide()
    assert [(each.usd, each.fee) for each in paid] == [(5, 3), (5, 3)]
    assert (waiting.version, waiting.state["tone"], len(waiting.events("gate.opened"))) == (1, "plain", 1)
    assert [event.kind for event in check_record(waiting, new, tmp_path).ledger.moves] == ["thread.upgraded"]
    assert Path.objects.count() == 1

    with pytest.raises(FlowError, match=r"default of `refund.fee` was 3 and is now 4"):
        register(refunds(state=with_fee(4)))


def test_a_subject_from_before_a_new_member_is_edited_on_its_page(person, client_of, tmp_path):
    paid, thread = [], run(refunds(editable=["usd"]))
    new = deploy(refunds(editable=["usd"], state=with_fee(3), paid=paid))
    rita, request = client_of(person("rita", "reviewer")), ReviewRequest.objects.get()
    form = drawn(rita, request) | {"refund.usd": "4", "_digest": request.manifest_digest}
    assert rita.post(f"/review/{request.id}/edit/", form).status_code == 302
    work()
    thread.decide()
    assert [(each.usd, each.fee) for each in paid] == [(4, 3)]
    check_record(thread, new, tmp_path)


def test_older_code_leaves_an_upgraded_thread_alone_and_may_still_run_the_others():
    paid, old = [], refunds("draft review hold send_it")
    upgraded, other = run(old), run(old)
    new = deploy(refunds("draft review hold send_it", state=with_fee(3), paid=paid))
    vidima.send(str(upgraded.id), "hold", "early")

    deploy(old)
    upgraded.decide()
    other.decide()
    assert (upgraded.cause, other.current_nodes) == ("no_definition", ["hold"])
    deploy(new)
    pass_time(seconds=31)
    work()
    assert (upgraded.status, len(paid)) == ("completed", 1)


def test_threads_are_moved_and_finish_without_the_old_code(command, monkeypatch, tmp_path):
    paid, old = [], refunds()
    threads = [run(old, usd=usd) for usd in range(1, 5)]
    threads[0].answer("approved")  # the effect that it unlocks is about to be renamed
    deploy(refunds(state=state_with(tone=(Input[str], "plain"))))
    assert "the field tone was added" in command("check", "--database").output
    new = deploy(second(paid))

    checked = command("check", "--database")
    assert (checked.exit_code, "4 threads can go on after `vidima move refunds" in checked.output) == (0, True)
    heads = [thread.head for thread in threads]
    planned = command("move", "refunds", "--from", "1", "--dry-run")
    assert "3: Goes from review to sanctions, and its request is withdrawn." in planned.output
    assert "1: Goes from send_it to sanctions. Its approval at review does not carry over." in planned.output
    assert [thread.head for thread in threads] == heads

    def die_in_the_third(point, state):
        if point == failpoints.Point.BEFORE_COMMIT and Thread.objects.filter(version=2).count() == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(failpoints, "hook", die_in_the_third)
        assert command("move", "refunds", "--from", "1", "--reason", "new checks").exit_code == 1
    again = command("move", "refunds", "--from", "1", "--reason", "new checks")
    assert (again.exit_code, "Moved 2 threads of refunds to version 2." in again.output) == (0, True)

    work()
    assert paid == []
    for thread in threads:
        thread.decide()
        assert (thread.status, thread.version, len(thread.events("thread.moved"))) == ("completed", 2, 1)
    assert paid == [Refund(usd=usd) for usd in range(1, 5)]
    for thread in threads[:2]:
        assert check_record(thread, new, tmp_path).ledger.moves[0].actor == "command"
    (key := tmp_path / "key.pem").write_text(command("key", "show").stdout)
    summary = command("verify", str(tmp_path / f"{threads[0].id}.zip"), "--key", str(key))
    assert "refunds, version 2, moved from 1" in summary.output
    later = refunds("draft sanctions review note deliver", 3)
    assert "note" in str(replay(transcript_of(threads[1].id), later).difference.how)

    register(refunds("draft"))  # version 1 has no threads now, and their histories still need its graph
    erase_thread(threads[0].id, Signer.command(), reason="asked")
    verify_database()


def test_a_carried_approval_runs_replays_and_verifies(tmp_path):
    paid, old = [], refunds("draft review hold send_it")
    thread = run(old)
    thread.decide()
    new = deploy(refunds("draft review hold note send_it", 2, paid=paid, state=state_with(tone=(Input[str], "a"))))
    move()
    vidima.send(str(thread.id), "hold", "go")
    work()
    assert (paid, len(thread.events("gate.opened"))) == ([Refund(usd=5)], 1)
    check_record(thread, new, tmp_path)
    grown = refunds("draft review hold note send_it", 2, state=state_with(tone=Input[str], more=(Replace[int], 0)))
    assert replay(transcript_of(thread.id), grown).difference is None


def test_an_approval_that_is_revived_with_sql_runs_nothing():
    paid, old = [], refunds()
    thread = run(old)
    thread.answer("approved")
    approved = Branch.objects.values("node", "state").get()
    deploy(migrating(refunds(version=2, paid=paid), state=lambda old: {"usd": 500}))
    move()
    (entry,) = thread.row.moves
    for moves in ([entry], [entry | {"carried": ["review"]}], None):
        Thread.objects.update(moves=moves, ending="", status="running")
        Branch.objects.update(**approved, phase="ready", due_at=thread.created_at, step=None)
        work()
        assert (thread.cause, paid) == ("unverified", [])
    with pytest.raises(Unverified):
        verify_database()


def test_a_running_thread_is_left_and_a_late_worker_runs_no_old_code_after_a_move(command):
    old = refunds()
    thread = start(old)
    slow = thread.claim(old).perform()
    deploy(second())
    left = command("move", "refunds", "--from", "1", "--reason", "new checks")
    assert (left.exit_code, "It is running draft" in left.output, str(thread.id) in left.output) == (1, True, True)
    pass_time(seconds=31)
    assert move().moved_count == 1
    slow.commit()
    assert slow.store.change(lambda state: claim(state, worker_for(slow.executor, "late"))) is None
    work()
    assert thread.path == ["draft", "sanctions", "review"]
    verify_database()


@pytest.mark.django_db(transaction=True)
def test_a_move_and_an_approval_at_once_never_pay_what_was_not_approved():
    paid, old = [], refunds()
    threads = [run(old) for _ in range(3)]
    requests = [thread.requests()[0] for thread in threads]
    deploy(migrating(refunds(version=2, paid=paid), state=lambda old: {"refund": {"usd": 500}}))
    mover = Mover("refunds", 1)
    for thread, request in zip(threads, requests, strict=True):
        report, answer = in_parallel(
            lambda id=thread.id: mover.move([id], by=BEN, authenticated="password", reason="fix"),
            lambda thread=thread, request=request: thread.answer("approved", request=request),
        )
        assert report.moved_count == 1
        assert isinstance(answer, NotOpen) or answer.kind == "gate.decided"
    work()
    assert (paid, [thread.current_nodes for thread in threads]) == ([], [["review"]] * 3)
    verify_database()


def test_check_names_a_breaking_change_and_its_threads_and_writes_nothing(command):
    thread = run(refunds())
    add_flow(refunds("draft review wire"))
    checked = command("check", "--database")
    assert checked.exit_code == 1
    assert "the node send_it was removed" in checked.output
    assert f"1 live thread at review: {thread.id}" in checked.output

    forget_added_flows()
    add_flow(refunds("draft review wire", 2))
    checked = command("check", "--database")
    assert (checked.exit_code, "version 1 is not loaded, so its threads would wait" in checked.output) == (1, True)
    assert Definition.objects.count() == 1


def test_a_refused_flow_and_a_broken_file_stop_no_other(configure, tmp_path, caplog, command, person, client_of):
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "good.py").write_text(
        "from vidima import *\nclass S(State): pass\n"
        "good, bad = Flow('good', S), Flow('bad', S)\ngood.chain(START, END)"
    )
    waiting = run(refunds())
    configure(flows=(str(tmp_path / "broken.py"), str(tmp_path / "good.py")))
    deploy(refunds("draft review wire"))
    assert [flow.name for flow in flows()] == ["good", "refunds"]
    assert all(text in caplog.text for text in ("SyntaxError", "Flow bad", "the node send_it was removed"))
    assert run("good").status == "completed"
    with pytest.raises(FlowError, match="still version 1"):
        start("refunds")
    waiting.decide()
    assert waiting.cause == "no_definition"
    assert command("check").exit_code == 1
    page = client_of(person("otto", "operator")).get("/flows/").text
    assert ("the node send_it was removed" in page, "broken.py" in page) == (True, True)


def test_an_admin_previews_and_moves_and_every_page_of_the_thread_still_opens(person, client_of, monkeypatch):
    old = refunds("draft review wire hold")
    threads = [run(old) for _ in range(3)]
    threads[0].decide()
    new = refunds("draft review deliver note hold", 2, state=state_with(tone=(Input[str], "a")))
    deploy(migrating(new, nodes={"wire": "deliver", "hold": "note"}))
    admin = client_of(person("ada", "admin", "auditor", "reviewer", "operator"))
    url = "/flows/refunds/move/1/"
    assert url in admin.get("/flows/refunds/").text
    preview = admin.get(url).text
    assert ("Its request at review opens again. Sets tone." in preview, "from hold to note" in preview) == (True, True)

    form = {"reason": "new checks", "fingerprint": new.graph.fingerprint}
    for wrong in ({"reason": " "}, {"fingerprint": "stale"}, {"after": "x"}):
        assert admin.post(url, form | wrong).status_code == 422
    assert admin.get("/flows/refunds/move/2/").status_code == 422
    monkeypatch.setattr(pages, "THREADS_PER_REQUEST", 2)
    partly = admin.post(url, form).context
    done = admin.post(url, form | {"after": partly["after"], "moved": partly["moved"]}, follow=True)
    assert "Moved 3 threads to version 2." in done.text
    work()

    catch_up()
    timeline = admin.get(f"/audit/threads/{threads[0].id}/").text
    assert all(text in timeline for text in ("Moved from version 1 to 2", "new checks", "wire to deliver", "Valid"))
    assert "Moved to version 2" in admin.get(f"/threads/{threads[0].id}/").text
    links = [f"/threads/{thread.id}/steps/{step.number}/" for thread in threads[:2] for step in thread.steps()]
    links += re.findall(r'id="branch-\d+"[^>]*href="([^"]+)"', timeline)
    links += [f"/review/{request.id}/" for request in ReviewRequest.objects.all()]
    for link in (*links, "/audit/paths/", "/"):
        assert admin.get(link).status_code == 200, link
