"""Threads wait at a gate through a compatible deploy and a move that is killed half way, then finish and verify.

python -m benchmarks.move [THREADS]
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

FLOW = """
from vidima import END, START, Flow, Input, Patch, State

class Claim(State):
    usd: Input[int]
    {field}

flow = Flow("refunds", Claim, version={version})
review = flow.gate("review", subject=Claim.usd)

@flow.non_idempotent(approval=review, name={effect!r})
def pay(claim, ctx, usd):
    with open({ledger!r}, "a") as ledger:
        print(usd.value, file=ledger)
    return Patch()

flow.outcomes(review, approved=pay, rejected=END)
flow.chain(pay, END)
"""
FIRST = "flow.chain(START, review)"
SECOND = """
@flow.pure()
def sanctions(claim, ctx):
    return Patch()

flow.chain(START, sanctions, review)
flow.migrate(from_version=1, nodes={"send_it": "deliver", "review": "sanctions"})
"""
NEW_FIELD = 'tone: Input[str] = Input("plain")'


@contextmanager
def timed(label, count):
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    print(f"{label}: {count:,} threads in {seconds:.1f} s, {seconds / count * 1000:.1f} ms each", flush=True)


def measure(count, folder):
    import vidima
    from review.actions import decide
    from review.models import OPEN, ReviewRequest
    from vidima.installation import use_flows
    from workflow.machine.enums import Outcome, Status
    from workflow.models import Thread
    from workflow.worker import drive_thread

    ledger, command = folder / "ledger", [sys.executable, "-m", "vidima"]

    def deploy(name, wiring, **parts):
        (folder / name).write_text(FLOW.format(ledger=str(ledger), **parts) + wiring)
        use_flows(str(folder / name))

    def work():
        for thread_id in list(Thread.objects.filter(status=Status.RUNNING).values_list("id", flat=True)):
            drive_thread(thread_id)

    def approve(requests):
        for request in requests:
            decide(
                request,
                by=reviewer,
                authenticated="password",
                outcome=Outcome.APPROVED,
                manifest_digest=request.manifest_digest,
            )
        work()

    reviewer, waiting = add_reviewer(), ReviewRequest.objects.filter(status=OPEN)
    deploy("first.py", FIRST, field="", version=1, effect="send_it")
    with timed("Started, and run to the gate", count + 1):
        for usd in range(count + 1):
            vidima.start("refunds", {"usd": usd})
        work()

    deploy("with_field.py", FIRST, field=NEW_FIELD, version=1, effect="send_it")
    subprocess.run([*command, "check", "--database"], check=True)
    approve(waiting[:1])
    assert Thread.objects.filter(status=Status.COMPLETED).count() == 1

    deploy("second.py", SECOND, field=NEW_FIELD, version=2, effect="deliver")
    move = [*command, "move", "refunds", "--from", "1", "--reason", "A step was inserted"]
    with timed("Dry run", count):
        subprocess.run([*move, "--dry-run"], check=True)
    with timed("Moved, in two runs", count):
        with subprocess.Popen(move) as first:
            while Thread.objects.filter(version=2).count() < count // 2 and first.poll() is None:
                time.sleep(0.1)
            first.kill()
        print(f"Killed after {Thread.objects.filter(version=2).count():,}", flush=True)
        subprocess.run(move, check=True)
    with timed("Approved and finished", count):
        work()
        approve(list(waiting))
    assert Thread.objects.filter(status=Status.COMPLETED, version=2).count() == count
    assert sorted(map(int, ledger.read_text().split())) == list(range(count + 1))
    subprocess.run([*command, "verify"], check=True)


def add_reviewer():
    from django.contrib.auth.models import Group, User

    user = User.objects.create_user("reviewer")
    user.groups.add(Group.objects.get_or_create(name="reviewer")[0])
    return user


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("DATABASE_URL", None)
        os.environ["VIDIMA_HOME"] = home

        from vidima.installation import open_site

        open_site()
        measure(int(sys.argv[1]) if sys.argv[1:] else 1000, Path(home))
