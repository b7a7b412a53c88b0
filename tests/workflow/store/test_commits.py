"""A step is written once, and its thread stays visible to pages, `verify` and the sealer while it runs."""

import re
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import connection, transaction

from audit.integrity.database import verify_database
from audit.log import sealer
from audit.models import Leaf
from tests.harness import pass_time, run, start, work
from tests.workflow.store.test_committer import counting, noted
from vidima import END, START, Append, Flow, Patch, State, tool
from workflow.machine.state import Write
from workflow.models import Blob, Branch, Step, StoredStep, Thread, Unsealed
from workflow.store import clock
from workflow.store.sql import query
from workflow.store.transaction import commit

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_running_attempt_is_a_step_with_no_stored_row():
    seen = []

    def look():
        steps = list(Step.objects.order_by("number"))
        running = Step.objects.get(status="running", started_at__lte=clock.now())
        seen.append(([step.status for step in steps], StoredStep.objects.count(), running.started_at))
        assert verify_database()["threads"] == 1

    thread = run(counting(look), up_to=2)

    assert thread.status == "completed", thread.reason
    first, second = thread.steps()
    assert seen == [(["running"], 0, first.started_at), (["completed", "running"], 1, second.started_at)]
    assert StoredStep.objects.count() == 2


def test_a_shared_blob_that_is_sent_again_after_a_wait_is_stored_once():
    class Notes(State):
        said: Append[str]

    answer, remark = "an answer " * 50, "a remark " * 50

    @tool(version="1")
    def look_up() -> str:
        return answer

    flow = Flow("notes", Notes)

    def round_of(name):
        ask = flow.recorded(name=f"ask_{name}", writes=[Notes.said])(lambda _, ctx: Notes.said.add(ctx.call(look_up)))
        return ask, flow.pure(name=f"add_{name}", writes=[Notes.said])(lambda *_: Notes.said.add(remark))

    nap = flow.wait("nap", until=lambda _: clock.now() + timedelta(hours=1))
    flow.chain(START, *round_of("first"), nap, *round_of("again"), flow.pure(name="last")(lambda *_: Patch()), END)
    thread = run(flow)
    pass_time(hours=2)
    work()

    assert (thread.status, thread.state["said"]) == ("completed", [answer, remark] * 2)
    bodies = [bytes(body) for body in Blob.objects.values_list("body", flat=True)]
    assert [sum(text.encode() in body for body in bodies) for text in (answer, remark)] == [1, 1]
    assert verify_database()["threads"] == 1


def test_a_running_thread_is_sealed_without_marks():
    seen = []

    def seal():
        marks, waiting = Unsealed.objects.count(), sealer.unsealed_chains()
        sealer.seal()
        sealer.seal()
        is_sealed = Leaf.objects.filter(head=Thread.objects.get().head).count() == 1
        seen.append((marks, waiting, is_sealed, sealer.unsealed_chains()))

    thread = run(counting(seal), up_to=3)
    sealer.seal()

    assert seen == [(1, 1, True, 0), (0, 1, True, 0), (0, 1, True, 0)]
    assert Leaf.objects.latest("index").head == thread.head
    assert (Leaf.objects.count(), verify_database()["unsealed"]) == (4, 0)


def test_a_lost_workers_attempt_is_stored_and_its_thread_marked():
    flow = counting()
    thread = start(flow, up_to=1)
    thread.claim(flow)
    sealer.seal()
    pass_time(minutes=1)

    assert list(StoredStep.objects.values_list("status", flat=True)) == ["crashed"]
    assert (Branch.objects.get().attempt, Unsealed.objects.get().seq) == (None, thread.seq)


@pytest.mark.postgres
def test_steps_in_a_row_change_no_index_and_update_no_step(configure):
    configure(lease_seconds=3600, slice_seconds=3600)
    counts = []

    def count_writes():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT relname, n_tup_ins, n_tup_upd - n_tup_hot_upd, n_tup_hot_upd FROM pg_stat_xact_user_tables"
            )
            counts.append({name.removeprefix("vidima_workflow_"): row for name, *row in cursor.fetchall()})

    with transaction.atomic():
        run(counting(count_writes), up_to=3)

    before, after = counts[-2:]
    written = {name: [new - old for new, old in zip(row, before[name], strict=True)] for name, row in after.items()}
    assert {name: row for name, row in written.items() if any(row)} == {
        "thread": [0, 0, 1],
        "branch": [0, 0, 1],
        "storedstep": [1, 0, 0],
        "blob": [1, 0, 0],
        "event": [2, 0, 0],
    }


def test_a_lease_that_has_run_down_is_renewed_by_the_next_step(configure, slow_clock):
    configure(lease_seconds=160)
    left = []

    def use_up_some():
        left.append((Branch.objects.get().due_at - clock.now()).total_seconds())
        pass_time(seconds=7)

    run(counting(use_up_some), up_to=6)
    assert (len(left), min(left) > 145) == (6, True)


def test_a_threads_steps_are_found_by_index():
    thread = run(counting(), up_to=2).row
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET enable_seqscan = off")
    page = thread.steps.order_by("number")[:50]
    one = Step.objects.select_related("thread__definition").filter(thread=thread, number=1)
    several = Step.objects.filter(thread_id__in=[thread.id, uuid4()], attempt=1)
    plans = [steps.explain() for steps in (page, one, several)]
    connection.close()

    assert not re.search(r"(Seq Scan on|SCAN) vidima_workflow_(storedstep|branch)", "\n".join(plans))


@pytest.mark.postgres
def test_no_statement_of_a_commit_is_compiled():
    """Without scans in its plans, a statement on a table with no index seems costly enough to compile."""
    state = noted(start(counting(), up_to=1), Write("CREATE TEMP TABLE seen AS SELECT current_setting('jit')", []))
    assert commit(state)
    assert query("SELECT * FROM seen") == [("off",)]
    connection.close()
