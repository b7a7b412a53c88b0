"""Makes the threads of `orders.py`, and later finishes them. Django is set up when this is imported."""

import json

from review.models import ReviewRequest, UnknownOutcome
from tests.harness import Handle, pass_time, start, work
from tests.releases.acts import command
from vidima.models import Message, Webhook
from vidima.webhooks.delivery import decrypted
from vidima.webhooks.views import add_webhook
from workflow.machine.enums import Actor, Answer
from workflow.machine.items import ItemChanges
from workflow.models import Batch
from workflow.runtime.registry import flow_named, forget_added_flows, import_source
from workflow.schedules import Timer

SCAN = bytes(range(256)) * 40
TERMS = "Zahlbar in dreißig Tagen. " * 200  # long enough to be stored as a part
ROWS = b"vendor,ref\nRow one,007\nRow two,008\n"
RECEIPTS = {
    "by_item": f"3.50 to Acme, {len(SCAN)} bytes",
    "with_file": f"903.50 to Acme, {len(SCAN)} bytes",
    "patched": "1 to Patched, 0 bytes",
    "forked": "903.50 to Forked, 0 bytes",
    **{name: f"903.50 to {name}, 0 bytes" for name in ("moved", "at_child", "dead_worker", "fork_source")},
}


def show(thread_id):
    return json.loads(command("show", thread_id, "--json"))


def start_with_file(scratch, key):
    (scratch / "scan.bin").write_bytes(SCAN)
    options = ["--input", json.dumps({"vendor": "Acme", "terms": TERMS}), "--attach", f"scan={scratch / 'scan.bin'}"]
    return command("start", "orders", *options, "--key", key, "--priority", "high").strip()


def start_batch(scratch, *options):
    (scratch / "rows.csv").write_bytes(ROWS)
    return command("start", "orders", "--file", scratch / "rows.csv", *options).split()


def approve_waiting(**filters):
    for request in list(ReviewRequest.objects.waiting().filter(**filters)):
        Handle(request.thread_id).decide()


def make(folder, scratch):
    """Returns what `finish` needs."""
    flow, old_flow = flow_named("orders"), import_source(str(folder / "orders.py")).orders(1)
    webhook = add_webhook(
        url="https://example.org/hook", events=["thread.completed"], flow="orders", by=Actor.command()
    )
    Timer().tick()
    command("schedule", "pause", "orders", "yearly", "--reason", "Not yet.")
    ids = {name: start_with_file(scratch, name) for name in ("by_item", "with_file")}
    ids["patched"] = start(flow, vendor="Patched").id
    ids |= {name: start(flow, vendor=name).id for name in ("fork_source", "undone", "to_undo")}
    ids["moved"] = start(old_flow, vendor="moved").id
    ids["agent"] = start(flow_named("questions"), text=TERMS).id
    rows = start_batch(scratch)
    work()
    approve_waiting(gate="vet")
    command("key", "rotate")

    command("move", "orders", "--from", 1, "--reason", "A new name.")
    forget_added_flows()
    command("patch", ids["patched"], "--set", 'lines=[{"what": "ink"}]', "--reason", "Ink alone.")
    ids["forked"] = command(
        "fork", ids["fork_source"], "--from-step", 1, "--set", 'vendor="Forked"', "--reason", "Typo."
    ).strip()
    command("cancel", ids["undone"], "--reason", "Not needed.")
    ids["at_child"] = start(flow, vendor="at_child").id
    work()
    command("backup", scratch / "backup")  # so it lacks the next payment, which the marks have
    Handle(ids["by_item"]).decide(items=ItemChanges(rejected=frozenset({2})), comment="No gold.")
    command("export", ids["by_item"], "--out", folder / "orders.zip")

    dead = start(flow, vendor="dead_worker")
    assert dead.claim(flow)
    threads = {name: show(thread_id) for name, thread_id in (ids | {"dead_worker": dead.id}).items()}
    return {"threads": threads, "rows": rows, "webhook_secret": decrypted(webhook.secret)}


def check_stored(facts, scratch):
    ids = {name: thread["id"] for name, thread in facts["threads"].items()}
    assert start_with_file(scratch, "with_file") == ids["with_file"]
    assert start_batch(scratch, "--repeats", "skip") in ([], facts["rows"])
    assert '"Row one","007"' in command("batch", "results", Batch.objects.earliest("created_at").id)
    assert ids["with_file"] in command("list", "--search", "dreißig")
    assert "yearly" in command("schedule", "list")
    assert decrypted(Webhook.objects.get().secret) == facts["webhook_secret"] and Message.objects.exists()


def finish(facts):
    threads = facts["threads"]
    command("cancel", threads["to_undo"]["id"], "--reason", "Not needed.")
    pass_time(hours=1)
    work()
    while ReviewRequest.objects.waiting().exclude(flow="claims"):
        approve_waiting(flow__in=["orders", "stock", "questions"])
        for effect in UnknownOutcome.objects.waiting().exclude(thread__flow="claims"):  # what a fork's source has run
            Handle(effect.thread_id).settle(Answer.RUN_AGAIN, acknowledged=True)

    now = {name: show(thread["id"]) for name, thread in threads.items()}
    assert {name: now[name]["state"].get("receipt") for name in RECEIPTS} == RECEIPTS, now
    assert now["with_file"]["state"]["terms"] == TERMS
    assert now["agent"]["state"]["answer"] == "Credited 12.50"
    assert [show(thread_id)["status"] for thread_id in facts["rows"]] == ["completed"] * 2
    for name in ("undone", "to_undo"):
        (child,) = now[name]["children"]
        assert [step["node"] for step in show(child)["steps"]].count("release") == 1
        assert now[name]["status"] == "cancelled"
    command("replay", *(thread["id"] for thread in now.values()))
