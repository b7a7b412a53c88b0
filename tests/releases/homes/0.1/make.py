"""How the homes beside this file were made. It imports the code of 0.1, so it runs only in a checkout of that release.

There, run `PYTHONPATH=. python PATH/make.py`, and again with `DATABASE_URL` naming an empty PostgreSQL database.
"""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from tests.releases.acts import command
from tests.releases.make import WARNING

HERE = Path(__file__).resolve().parent
TEXT = "Charged twice: 45,50 €"


def make(folder, home):  # noqa: C901
    command("migrate")

    from django.db import connections
    from django.test import Client
    from review.decisions import decide, edit
    from review.people.accounts import add_account
    from vidima.webhooks.actions import add_webhook
    from workflow.engine import clock
    from workflow.engine.driving import drive_thread
    from workflow.engine.shutdown import stopping
    from workflow.rules.actors import Actor
    from workflow.running import faults
    from workflow.running.faults import Point

    from review.models import Request
    from tests.harness import work
    from vidima.cli.accounts import account_named
    from workflow.models import Branch

    threads = {}

    def start(name, flow, *options, **values):
        values = {"text": TEXT, **values} if flow in ("refunds", "disputes") else values
        threads[name] = command("start", flow, "--input", json.dumps(values), *options).strip()

    def drive(name):
        ready = Branch.objects.filter(thread_id=threads[name], phase="ready")
        while not stopping.is_set() and (branch := ready.filter(due_at__lte=clock.now()).first()):
            drive_thread(branch.thread_id)

    def as_person(name, by):
        request = Request.objects.waiting().filter(thread_id=threads[name]).earliest("seq")
        return request, {
            "by": account_named(by),
            "manifest_digest": request.manifest.digest,
            "authenticated": "password",
        }

    def answer(name, outcome="approved", by="ada"):
        request, who = as_person(name, by)
        decide(request, outcome=outcome, comment="As the help says.", **who)

    def drive_until(name, point, node, then):
        """In a process of its own, which calls `then` when it gets there."""
        connections.close_all()
        if not (child := os.fork()):
            faults.hook = lambda at, job: then() if at == point and job.node.name == node else None
            drive(name)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        stopping._byte[0] = 0  # the flag is shared with the child

    def die():
        os._exit(0)

    everything = ["admin", "operator", "auditor", "reviewer"]
    for name, roles in (("ada", ["reviewer"]), ("ben", ["reviewer"]), ("cy", everything)):
        add_account(name, "not-a-secret-password", roles, by=Actor.command())
    token = command("token", "add", "cy", "--label", "shop").strip()
    events = ["thread.completed", "thread.waiting_for_human_review"]
    webhook = add_webhook(url="https://shop.example/hook", events=events, paused=True, by=Actor.command())

    for name in ("completed", "rejected", "erased", "cancelled", "edited", "dead_before_effect", "dead_after_effect"):
        start(name, "refunds")
    start("dead_in_idempotent", "refunds")
    start("at_gate", "refunds", "--key", "claim-1")
    start("one_vote", "refunds", quorum=2)
    start("reconciling", "refunds", trouble="hangs up")
    start("failed", "refunds", trouble="fatal")
    start("sent_to_fail", "refunds", trouble="fraud")
    start("map_at_gates", "orders")
    start("in_fork", "accounts")
    start("unread_value", "accounts")
    start("agent_completed", "disputes")
    start("agent_at_approval", "disputes")
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "shop-1", "Host": "localhost"}
    body = {"flow": "refunds", "input": {"text": TEXT}}
    started = Client(headers=headers).post("/api/v1/threads", body, content_type="application/json")
    threads["from_api"] = started.json()["id"]
    (home / "rows.csv").write_text("ticket,text\n1,Charged twice\n2,Charged again\n")
    rows = command("start", "refunds", "--file", home / "rows.csv", "--key", "ticket").split()
    threads |= dict(zip(("batch_completed", "batch_at_gate"), rows, strict=True))
    work()

    for name in ("completed", "erased", "one_vote", "reconciling", "map_at_gates", "unread_value", "agent_completed"):
        answer(name)
    answer("batch_completed")
    answer("rejected", "rejected")
    request, who = as_person("edited", "ben")
    edit(request, subject={"usd": "40.00"}, comment="Less the fee.", **who)
    command("send", threads["unread_value"], "deposit", "--value", '"120.00"', "--key", "bank-1")
    command("cancel", threads["cancelled"], "--reason", "The customer withdrew it.")
    work()
    command("erase", threads["erased"], "--reason", "The customer asked.")
    command("case", "add", threads["completed"], threads["agent_completed"])
    for flow in ("refunds", "disputes"):
        command("eval", flow)

    for name, point, node in (
        ("dead_before_effect", Point.BEFORE_CODE, "pay"),
        ("dead_after_effect", Point.AFTER_CODE, "pay"),
        ("dead_in_idempotent", Point.AFTER_CODE, "notify"),
    ):
        answer(name)
        drive_until(name, point, node, die)
    for name, flow, point, node, then in (
        ("dead_in_step", "refunds", Point.AFTER_CODE, "propose", die),
        ("dead_in_map", "refunds", Point.AFTER_CALL, "look_up", die),
        ("agent_dead_in_turn", "disputes", Point.AFTER_CODE, "clerk.turn", die),
        ("in_map", "refunds", Point.AFTER_CODE, "look_up", stopping.set),
        ("agent_between_turns", "disputes", Point.AFTER_CODE, "clerk.report", stopping.set),
    ):
        start(name, flow)
        drive_until(name, point, node, then)
    start("backing_off", "refunds", trouble="busy")
    drive("backing_off")
    start("approved", "refunds")
    drive("approved")
    answer("approved")
    start("queued", "refunds")

    for name in ("completed", "edited", "erased", "agent_completed", "map_at_gates", "dead_after_effect"):
        command("export", threads[name], "--out", folder / f"{name}.zip")
    command("export", threads["reconciling"], "--no-content", "--out", folder / "reconciling.zip")
    command("verify")
    (folder / "log.checkpoint").write_text(command("checkpoint"))
    (folder / "public.pem").write_text(command("key", "show"))
    (folder / "test-only-signing-key.pem").write_text(WARNING + (home / "keys" / "signing.pem").read_text())
    shutil.copy(home / "ledger.txt", folder)
    facts = {
        "made_at": datetime.now(UTC).isoformat(),
        "token": token,
        "webhook_secret": webhook.secret,
        "threads": {name: json.loads(command("show", thread, "--json")) for name, thread in threads.items()},
    }
    (folder / "facts.json.gz").write_bytes(gzip.compress(json.dumps(facts, indent=1).encode()))
    (folder / "database.sql.gz").write_bytes(gzip.compress(dump(home).encode()))


def dump(home):
    if url := os.environ.get("DATABASE_URL"):
        options = ["--no-owner", "--no-privileges", "--rows-per-insert=500"]
        lines = subprocess.check_output(["pg_dump", *options, url], text=True).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith(("\\restrict", "\\unrestrict")))  # for psql
    with closing(sqlite3.connect(home / "vidima.sqlite3")) as database:
        return "".join(f"{statement}\n" for statement in database.iterdump())


def main():
    folder = HERE / ("postgresql" if os.environ.get("DATABASE_URL") else "sqlite")
    folder.mkdir()
    # Records name the machine and its user, which do not belong in a repository.
    with (
        tempfile.TemporaryDirectory() as home,
        patch("socket.gethostname", return_value="example"),
        patch("getpass.getuser", return_value="example"),
    ):
        os.environ |= {"VIDIMA_HOME": home, "VIDIMA_FLOWS": str(HERE / "flows.py"), "CELERY_BROKER_URL": "memory://"}
        make(folder, Path(home))


if __name__ == "__main__":
    main()
