from pathlib import Path

ONCE_EACH = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}

APPROVE = """
from django.contrib.auth.models import User
from review.actions import decide
from review.models import ReviewRequest
from workflow.machine.enums import Outcome

request = ReviewRequest.objects.waiting().get()
decide(request, by=User.objects.get(), outcome=Outcome.APPROVED, manifest_digest=request.manifest_digest, comment="",
       authenticated="password")
"""


def test_everything_is_killed_mid_run_and_while_a_gate_waits(installation, journal):
    installation.use_flows(*Path(__file__).with_name("flows").glob("*.py"))
    installation.migrate()
    up = installation.up("--workers", 4)
    at_wait = installation.start("parcel", {}, "--wait")
    installation.run("user", "add", "rita", "--role", "reviewer", "--password-stdin", input="a long passphrase\n")
    at_gate = installation.start("payout", {"name": "at_gate", "needs_review": True}, "--wait")
    for node in ONCE_EACH:
        journal.hold(f"in_{node}", node)
    names = [*(f"in_{node}" for node in ONCE_EACH), "queued"]
    ids = installation.run("start", "payout", "--file", "-", input="\n".join(["name", *names])).stdout.split()
    for node in ONCE_EACH:
        journal.wait_for(f"in_{node}", node)
    before = installation.show(at_gate)

    installation.crash(up)
    journal.release()
    assert journal.runs("queued") == {}
    installation.up()
    installation.spawn("sweeper")  # that of `up` first waits for a whole lease
    installation.wait_until_settled()

    status = {thread["id"]: thread["status"] for thread in installation.threads()}
    assert {name: (status[id], journal.runs(name)) for name, id in zip(names, ids, strict=True)} == {
        "in_price": ("completed", ONCE_EACH | {"price": 2}),
        "in_look_up": ("completed", ONCE_EACH | {"look_up": 2}),
        "in_pay": ("waiting_for_reconciliation", {"price": 1, "look_up": 1, "pay": 1}),
        "in_notify": ("completed", ONCE_EACH | {"notify": 2}),
        "queued": ("completed", ONCE_EACH),
    }
    assert before["status"] == "waiting_for_human_review"
    assert installation.show(at_gate) == before

    assert status[at_wait] == "waiting_for_event"

    installation.run_python(APPROVE + f"import vidima; vidima.send({at_wait!r}, 'delivery', 'Ada')")
    installation.wait_until_settled()
    assert installation.show(at_gate)["status"] == "completed"
    assert installation.show(at_wait)["state"] == {"signed_by": ["Ada"]}
    assert journal.runs("at_gate") == ONCE_EACH
