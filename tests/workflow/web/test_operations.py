"""The dashboard's figures and warnings, and what an operator can do from the pages around it."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.core.cache.backends import base, locmem
from pytest_django.asserts import assertContains, assertNotContains

from tests.harness import run, start, work
from vidima import END, START, Append, Fatal, Flow, Input, Patch, State
from workflow import health
from workflow.actions import pause_flow, start_row
from workflow.broker import BULK_QUEUE, QUEUE
from workflow.health import SWEEPER, WORKER
from workflow.machine.enums import PROGRAM
from workflow.models import Call, Pause, StoredStep, Thread
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.store import clock
from workflow.web.views import dashboard
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db(transaction=True)


class Job(State):
    fault: Input[str] = Input("")
    payments: Append[Decimal]


class Down(Fatal):
    pass


def jobs(version=1, *, mended=()):
    flow = Flow("jobs", Job, version=version)

    @flow.pure()
    def fetch(job, ctx):
        if job.fault and job.fault not in mended:
            raise {"down": Down, "bad": Fatal}[job.fault](f"for {ctx.thread_id}")
        return Patch()

    flow.chain(START, fetch, END)
    add_flow(flow)
    return flow


def test_a_silent_process_is_named_with_what_to_do(operator, monkeypatch):
    def findings():
        return [check.finding for check in operator.get("/").context["health"] if not check.is_up]

    assertContains(operator.get("/"), "<code>vidima worker</code>")
    health.beat(SWEEPER)
    health.beat(WORKER, queues=[QUEUE])
    assert findings() == ["No worker takes batches"]
    health.beat(WORKER, queues=[QUEUE, BULK_QUEUE])
    assert findings() == []
    clock.shift += timedelta(minutes=1)
    monkeypatch.setattr(health, "broker_answers", lambda: False)
    health.beat(SWEEPER)
    assert findings() == ["No worker is running", "The broker does not answer"]


def test_today_counts_what_was_done_and_spent_since_midnight(operator):
    clock.shift = datetime(2031, 5, 1, 23, 30, tzinfo=UTC) - datetime.now(UTC)
    flow = jobs()
    run(flow)
    overnight = start(flow)
    for number, nanos in enumerate((700, 20)):
        at = clock.now() + timedelta(hours=number)
        made = {"started_at": at, "finished_at": at, "cost_nanos": nanos, "step": 1, "occurrence": 1}
        Call.objects.create(thread_id=overnight.id, number=number, **made)
    clock.shift += timedelta(hours=1)
    failed = run(flow, fault="bad")
    Thread.objects.update(cost_nanos=720)
    Thread.objects.filter(id=failed.id).update(cost_nanos=3, unpriced_calls=1)

    today = operator.get("/").context["today"]
    assert (today.started, today.completed, today.failed) == (1, 1, 1)
    assert (today.spent_usd, today.unpriced_calls) == (Decimal("23e-9"), 1)
    assert [(hour.completed, hour.failed) for hour in today.hours[-3:]] == [(0, 0), (1, 0), (1, 1)]


def test_what_nobody_takes_is_stuck_unless_it_is_paused_or_queues_in_a_moving_batch(operator):
    def stuck():
        page = operator.get("/?status=stuck")
        assert sum(holdup.threads for holdup in page.context["holdups"]) == len(page.context["rows"])
        return {thread.id for thread, _ in page.context["rows"]}

    flow = jobs()
    single = start(flow).id
    row, other = (start_row(flow, {}, [], by=PROGRAM).id for _ in range(2))
    assert stuck() == set()
    clock.shift += timedelta(minutes=3)
    assert stuck() == {single, row, other}
    drive_thread(other)
    assert stuck() == {single}
    pause_flow("jobs", by=PROGRAM, reason="for now")
    assert stuck() == set()


def test_a_failure_that_format_1_stored_is_in_the_same_group(operator):
    flow = jobs()
    old, _ = run(flow, fault="down"), run(flow, fault="down")
    StoredStep.objects.filter(thread_id=old.id).update(reason="raised Down")
    [group] = operator.get("/").context["groups"]
    assert (group.title, group.count, group.threads().count()) == ("fetch raised Down", 2, 2)


def test_failures_are_grouped_by_cause_and_settled_together(operator):
    mended = []
    flow = jobs(mended=mended)
    down, bad = [run(flow, fault="down") for _ in range(2)], run(flow, fault="bad")
    groups = operator.get("/").context["groups"]
    assert [(group.title, group.count) for group in groups] == [("fetch raised Down", 2), ("fetch raised Fatal", 1)]
    first, second = (f"/failures/{group.id}/" for group in groups)

    form = {"seen": operator.get(first).context["seen"], "verb": "retry", "reason": "it is back"}
    unseen = run(flow, fault="down")
    assertContains(operator.post(f"{first}settle/", form | {"reason": ""}), "needs a reason", status_code=422)
    mended.append("down")
    assertContains(operator.post(f"{first}settle/", form, follow=True), "Retried 2 threads")
    work()
    assert [thread.status for thread in (*down, unseen, bad)] == ["completed", "completed", "failed", "failed"]
    assert down[0].events("thread.retried")[0].actor_name == "otto"

    operator.post(
        f"{second}settle/", {"seen": operator.get(second).context["seen"], "verb": "cancel", "reason": "junk"}
    )
    assert (bad.status, bad.reason, unseen.status) == ("cancelled", "Cancelled by otto: junk", "failed")
    assertContains(operator.get(second, follow=True), "No thread is left")


def test_a_flows_page_shows_which_versions_have_live_threads_and_which_lack_code(operator):
    old = start(jobs(1))
    forget_added_flows()
    work()
    run(jobs(2))
    page = operator.get("/flows/jobs/")
    assert [(each.number, each.live, each.is_loaded) for each in page.context["flow_versions"]] == [
        (2, 0, True),
        (1, 1, False),
    ]
    assertContains(page, "The flow jobs, version 2")
    assertContains(page, "no worker has the code of")
    assert [thread.id for thread, _ in operator.get("/flows/jobs/?version=1").context["rows"]] == [old.id]
    assertContains(operator.get("/flows/"), "v1 · 1 live · code not loaded")
    assert operator.get("/flows/other/").status_code == 404


def test_a_flow_is_paused_and_resumed_with_a_reason(operator, person, client_of):
    thread = start(jobs())
    assertContains(operator.post("/flows/jobs/pause/", {"reason": ""}), "needs a reason", status_code=422)
    assertContains(operator.post("/flows/jobs/pause/", {"reason": "<prices>"}, follow=True), "&lt;prices&gt;")
    drive_thread(thread.id)
    assert (thread.step_count, Pause.objects.get().by_name) == (0, "otto")
    assertNotContains(client_of(person("ann", "admin")).get("/flows/jobs/"), "/resume/")
    operator.post("/flows/jobs/resume/", {"reason": "settled"})
    work()
    assert thread.status == "completed"


def test_an_operator_brings_a_value_to_a_wait_once(operator):
    flow = Flow("collecting", Job)
    flow.chain(START, flow.wait("first", into=Job.payments), flow.wait("second", into=Job.payments), END)
    thread = run(flow)
    url = f"/threads/{thread.id}/send/"
    assertContains(operator.get(f"/threads/{thread.id}/"), f"{url}first/")
    assertContains(operator.post(f"{url}first/", {"payments": "much"}), "Enter a number", status_code=422)
    for _ in range(2):
        assertContains(operator.post(f"{url}second/", {"payments": "2", "_key": "k"}, follow=True), "is kept")
    operator.post(f"{url}first/", {"payments": "1.50"})
    work()
    assert (thread.status, thread.state["payments"]) == ("completed", ["1.50", "2"])
    assert [event.actor_name for event in thread.events("value.sent")] == ["otto", "otto"]
    assertContains(operator.post(f"{url}first/", {"payments": "3"}), "has ended", status_code=422)


def test_costly_figures_are_cached_for_a_multiple_of_their_cost(monkeypatch):
    seconds, answers = [0.0], iter(range(9))

    def work_out():
        seconds[0] += 1
        return next(answers)

    for module in (base, locmem):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: seconds[0]))
    monkeypatch.setattr(dashboard, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    assert [dashboard.cached("key", work_out, rows=rows) for rows in (1, 1, 10**5, 10**5)] == [0, 1, 2, 2]
    seconds[0] += dashboard.CACHE_TIME_FACTOR
    assert dashboard.cached("key", work_out, rows=10**5) == 3
