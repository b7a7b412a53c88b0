"""Backing up and restoring as docs/production.md tells it."""

import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests import harness
from tests.servers import postgres_database
from tests.services import POSTGRES_URL
from vidima import END, START, Fatal, Flow, Patch, State
from vidima.restoring import hold_effects
from workflow.engine.controls import retry_thread

START_BOTH = """
import vidima
for name in ("paid", "unpaid"):
    vidima.start("payout", {"name": name, "needs_review": True})
"""
APPROVE = """
from django.contrib.auth import get_user_model
from review.decisions import decide
from review.models import Request
for request in Request.objects.waiting().order_by("thread__created_at")[:{count}]:
    ada = get_user_model().objects.get()
    decide(request, by=ada, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
"""
SETTLE = """
from tests.harness import ADA, Handle
from workflow.engine.reconciling import settle_effect
from workflow.models import Thread
for thread, answer in zip(Thread.objects.order_by("created_at"), ["happened", "run_again"]):
    held = Handle(thread.id).events("effect.unknown")[-1].seq
    settle_effect(thread.id, held, by=ADA, authenticated="password", answer=answer, reason="as the ledger shows")
"""


def back_up(installation, folder):
    shutil.copytree(installation.home / "keys", folder / "keys")
    if url := installation.environment.get("DATABASE_URL"):
        subprocess.run(["pg_dump", "--format=custom", f"--file={folder}/vidima.dump", url], check=True)
    else:
        with closing(sqlite3.connect(installation.home / "vidima.sqlite3")) as database:
            database.execute("VACUUM INTO ?", [f"{folder}/vidima.sqlite3"])


def restore(installation, folder, stack):
    shutil.rmtree(installation.home)
    shutil.copytree(folder / "keys", installation.home / "keys")
    if POSTGRES_URL:
        url = installation.environment["DATABASE_URL"] = stack.enter_context(postgres_database(POSTGRES_URL))
        subprocess.run(["pg_restore", "--no-owner", f"--dbname={url}", f"{folder}/vidima.dump"], check=True)
    else:
        shutil.copy(folder / "vidima.sqlite3", installation.home)
    installation.run("migrate")
    return installation.run("restored").stdout


def test_a_restored_backup_resumes_verifies_and_does_not_pay_again(production, journal, tmp_path):
    def serve():
        return [production.spawn("worker", "--workers", 2), production.spawn("sweeper")]

    def statuses_after(code):
        production.run_python(code)
        production.wait_until_settled()
        return [
            status for (status,) in production.query("SELECT status FROM vidima_workflow_thread ORDER BY created_at")
        ]

    production.run("migrate")
    production.run("user", "add", "ada", "--role", "reviewer", "--password-stdin", input="a long test password")
    processes = serve()
    assert statuses_after(START_BOTH) == ["waiting_for_human_review"] * 2
    back_up(production, tmp_path / "backup")
    assert statuses_after(APPROVE.format(count=1)) == ["completed", "waiting_for_human_review"]
    for process in processes:
        process.kill()

    with ExitStack() as stack:
        assert "2 unfinished threads" in restore(production, tmp_path / "backup", stack)
        serve()
        assert statuses_after(APPROVE.format(count=2)) == ["waiting_for_reconciliation"] * 2
        assert [journal.runs(name)["pay"] for name in ("paid", "unpaid")] == [1, 0]
        assert statuses_after(SETTLE) == ["waiting_for_reconciliation"] * 2  # the notice is an effect too
        assert statuses_after(SETTLE) == ["completed"] * 2
        production.run("verify")
    assert journal.runs("paid") == journal.runs("unpaid") == {"price": 1, "look_up": 1, "pay": 1, "notify": 1}


class Nothing(State):
    pass


@pytest.mark.django_db(transaction=True)
def test_a_failed_thread_is_held_when_retried_and_a_new_one_is_not():
    flow, faults, paid = Flow("shaky", Nothing), [Fatal("not yet")], []

    @flow.pure()
    def prepare(state, ctx):
        if faults:
            raise faults.pop()
        return Patch()

    @flow.non_idempotent()
    def pay(state, ctx):
        paid.append(ctx.thread_id)
        return Patch()

    flow.chain(START, prepare, pay, END)
    failed, completed = harness.run(flow), harness.run(flow)
    assert hold_effects(by=harness.ADA) == 1
    retry_thread(failed.id, by=harness.ADA, reason="mended")
    new = harness.run(flow)
    assert failed.status == "waiting_for_reconciliation"
    assert paid == [str(completed.id), str(new.id)]
