"""The payables example, as its page says to run it, with real processes."""

import json
import sys

import pytest
import urllib3

from tests.installation import Process
from tests.servers import wait_until
from vidima.examples.payables.samples import SCANS, scan

PACKAGE = "vidima.examples.payables"
APPROVE_ALL = """
from django.contrib.auth.models import User
from review.actions import decide
from review.models import ReviewRequest
for each in ReviewRequest.objects.waiting().filter(against_policy=False):
    digest = each.manifest_digest
    decide(each, by=User.objects.get(), outcome="approved", manifest_digest=digest, authenticated="password")
"""


@pytest.mark.sqlite
def test_invoices_arrive_are_moved_to_version_2_and_are_paid_or_released_within_the_ledgers_limits(installation):
    folder = installation.home / "examples" / "payables"
    installation.migrate()
    installation.use_flows(f"{PACKAGE}.flow")
    command, log = [sys.executable, "-m", f"{PACKAGE}.erp"], installation.directory / "erp"
    installation.processes.append(
        Process(command, log, popen=installation._popen, cwd=log.parent, env=installation.environment)
    )
    roles = ["--role=operator", "--role=facilities", "--role=engineering"]
    installation.run("user", "add", "ada", *roles, "--password-stdin", input="correct horse battery")
    headers = {"Authorization": f"Bearer {installation.run('token', 'add', 'ada').stdout.strip()}"}
    wait_until((folder / "erp.url").exists, "the ERP")
    site = installation.up()

    fields = {"body": json.dumps({"flow": "payables", "input": {}}), "scan": ("scan.pdf", SCANS["short-delivery"])}
    short = urllib3.request(
        "POST", f"{installation.url}/api/v1/threads", fields=fields, headers=headers, timeout=90
    ).json()["id"]
    orders = ["PO-1000", "PO-1004", "PO-1008", "PO-1001", "PO-1002"]  # three of one vendor
    for order in orders:
        (part := folder / "part").write_bytes(scan(order))
        part.rename(folder / "inbox" / f"{order}.pdf")
    make_due = "UPDATE vidima_workflow_storedschedule SET next_due = datetime('now', '-1 second') RETURNING 1"
    wait_until(lambda: installation.query(make_due), "the schedule")

    def has(count, condition):
        threads = f"SELECT 1 FROM vidima_workflow_thread WHERE flow = 'payables' AND {condition}"
        wait_until(lambda: len(installation.query(threads)) == count, f"{count} threads with {condition}", every=0.2)

    has(6, "status = 'waiting_for_human_review'")
    site.stop()
    installation.use_flows(f"{PACKAGE}.flow", f"{PACKAGE}.v2")
    installation.run("move", "payables", "--from", "1", "--reason", "Deliveries are now checked")
    installation.spawn("worker", "--workers", 6)
    installation.spawn("sweeper")
    has(6, "status = 'waiting_for_human_review' AND version = 2")
    installation.run_python(APPROVE_ALL)
    installation.run("cancel", short, "--reason", "Not all was delivered.")
    has(5, "status = 'completed'")
    has(1, "status = 'cancelled'")

    books = json.loads((folder / "books.json").read_text())
    assert sorted(paid["order"] for _, paid in books["payments"]) == sorted(orders)
    assert sorted(each["order"] for each in books["reservations"].values()) == sorted(orders)
    assert books["throttled"] == 0
