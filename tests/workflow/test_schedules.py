import json
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from audit.integrity.database import verify_database
from tests import harness
from vidima import END, START, Flow, FlowError, Input, Refused, State
from vidima.cli.schedules import schedule_command
from vidima.testing import run_flow
from workflow.machine.wording import sentence
from workflow.models import Event, StoredSchedule, Thread
from workflow.runtime.registry import add_flow
from workflow.schedules import Timer, pause_schedule, resume_schedule
from workflow.store import clock
from workflow.store.queries import state_of


class Report(State):
    due: Input[str]


def at_due(due):
    return {"due": due.strftime("%d %H:%M %Z")}


def scheduled(cron, *, tz="Europe/Berlin", inputs=at_due, when=None):
    flow = Flow("reports", Report)
    flow.chain(START, END)
    flow.schedule("nightly", cron, tz=tz, inputs=inputs, when=when)
    add_flow(flow)
    return flow


@pytest.fixture
def set_clock(monkeypatch):
    return lambda text: monkeypatch.setattr(clock, "now", lambda: datetime.fromisoformat(text).replace(tzinfo=UTC))


def started():
    return sorted(state_of(thread)["due"] for thread in Thread.objects.all())


@pytest.mark.parametrize(
    ("cron", "times", "expected"),
    [
        (
            "30 2 * * *",
            ["03-27 00:00", "03-27 01:30", "03-28 00:59", "03-28 01:00", "03-28 01:31", "03-29 00:30"],
            ["27 02:30 CET", "28 03:00 CEST", "29 02:30 CEST"],
        ),
        (
            "30 2 * * *",
            ["10-30 00:00", "10-30 00:30", "10-31 00:30", "10-31 01:10", "10-31 01:30", "11-01 01:30"],
            ["30 02:30 CEST", "31 02:30 CEST", "01 02:30 CET"],
        ),
        ("0 * * * *", ["03-27 23:30", "03-28 00:00", "03-28 01:00"], ["28 01:00 CET", "28 03:00 CEST"]),
        (
            "0 * * * *",
            ["10-30 23:30", "10-31 00:00", "10-31 01:00", "10-31 02:00"],
            ["31 02:00 CEST", "31 02:00 CET", "31 03:00 CET"],
        ),
    ],
    ids=["daily in spring", "daily in autumn", "hourly in spring", "hourly in autumn"],
)
def test_three_sweepers_start_each_due_time_once_through_a_clock_change(
    cron, times, expected, set_clock, transactional_db
):
    scheduled(cron)
    timers = [Timer() for _ in range(3)]
    for time in times:
        set_clock(f"2027-{time}")
        assert harness.in_parallel(*(timer.tick for timer in timers)) == [None] * 3
    assert started() == sorted(expected)


def test_a_schedule_that_is_first_loaded_in_the_repeated_hour_waits_for_the_next_day():
    schedule = scheduled("30 2 * * *").schedules["nightly"]
    due = schedule.next_after(datetime(2027, 10, 31, 1, 10, tzinfo=UTC))
    assert run_flow(scheduled("30 2 * * *"), schedule.inputs(due)).state.due == "01 02:30 CET"


def test_downtime_is_caught_up_and_a_pause_is_not(set_clock, db):
    scheduled("0 2 * * *", tz="UTC")
    for time in ("01 00:00", "03 12:00"):
        set_clock(f"2027-05-{time}")
        Timer().tick()
    assert started() == ["01 02:00 UTC", "02 02:00 UTC", "03 02:00 UTC"]
    assert {thread.started_by_name for thread in Thread.objects.all()} == {"schedule nightly"}

    pause_schedule("reports", "nightly", by=harness.ADA, reason="Audit week")
    with pytest.raises(Refused, match="already paused"):
        pause_schedule("reports", "nightly", by=harness.BEN, reason="Again")
    set_clock("2027-05-06 12:00")
    Timer().tick()
    resume_schedule("reports", "nightly", by=harness.ADA, reason="Done")
    set_clock("2027-05-07 02:00")
    Timer().tick()
    assert started()[3:] == ["07 02:00 UTC"]
    switches = Event.objects.filter(kind__startswith="schedule.").order_by("seq")
    assert [(each.kind, each.actor_name) for each in switches] == [
        ("schedule.paused", "ada"),
        ("schedule.resumed", "ada"),
    ]
    verify_database()


def test_a_deploy_changes_or_removes_a_schedule(set_clock, db):
    set_clock("2027-05-01 03:00")
    for cron in ("0 2 * * *", "0 1,4 * * *"):
        scheduled(cron, tz="UTC")
        Timer().tick()
    assert (StoredSchedule.objects.get().next_due, started()) == (datetime(2027, 5, 1, 4, tzinfo=UTC), [])
    scheduled("0 2 * * *").schedules.clear()
    Timer().tick()
    assert not StoredSchedule.objects.exists()


def test_a_due_time_that_when_declines_starts_no_thread_and_is_not_asked_about_again(set_clock, db):
    asked = []
    scheduled("0 0 * * *", when=lambda due: asked.append(due.day) or due.day != 3)
    for time in ("01 12:00", "04 12:00", "04 13:00"):
        set_clock(f"2027-05-{time}")
        Timer().tick()
    assert (asked, started()) == ([2, 3, 4], ["02 00:00 CEST", "04 00:00 CEST"])


@pytest.mark.parametrize(
    ("code", "trouble"),
    [
        ({"inputs": lambda due: {}["a secret"]}, "KeyError"),
        ({"inputs": lambda due: {"due": ["a secret"]}}, "due is not valid"),
        ({"inputs": lambda due: None}, "TypeError"),
        ({"when": lambda due: None}, "TypeError"),
    ],
)
def test_a_due_time_whose_code_fails_is_kept_until_the_code_is_corrected(code, trouble, set_clock, db, caplog):
    scheduled("0 2 * * *", tz="UTC", **code)
    for time in ("01 00:00", "02 12:00"):
        set_clock(f"2027-05-{time}")
        Timer().tick()
    shown = sentence(StoredSchedule.objects.get().trouble)
    assert trouble in shown and "secret" not in shown + caplog.text and started() == []
    scheduled("0 2 * * *", tz="UTC")
    Timer().tick()
    assert (started(), StoredSchedule.objects.get().trouble) == (["01 02:00 UTC", "02 02:00 UTC"], "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 */31 2 1#5"}, "never due"),
        ({"tz": "Berlin"}, "not a time zone"),
        ({"tz": "Europe"}, "not a time zone"),
        ({"tz": None}, "not a time zone"),
        ({"inputs": None}, "needs `inputs`"),
        ({"inputs": {"due": "now"}}, "`inputs` .* must be a function"),
        ({"when": True}, "`when` .* must be a function"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_declared(options, message):
    with pytest.raises(FlowError, match=message):
        scheduled(**{"cron": "0 2 * * *", **options})


def test_the_dashboard_shows_the_next_run_and_an_operator_pauses_it(person, client_of):
    scheduled("0 2 1 1 *")
    Timer().tick()
    operator, admin = client_of(person("otto", "operator")), client_of(person("ann", "admin"))
    pause = "/flows/reports/schedules/nightly/pause/"
    page = operator.get("/").text
    assert StoredSchedule.objects.get().next_due.isoformat() in page and pause in page
    assert "Next due" in (page := admin.get("/").text) and pause not in page
    assert operator.post(pause, {"reason": " "}).status_code == 422
    assert "by <bdi>otto" in operator.post(pause, {"reason": "Audit week"}, follow=True).text
    assert "Next due" in operator.post(pause.replace("pause", "resume"), {"reason": "Done"}, follow=True).text


def test_the_commands(db, monkeypatch):
    monkeypatch.setattr("vidima.cli.base.join_site", lambda: None)
    scheduled("0 2 1 1 *")
    Timer().tick()

    def run(*arguments):
        return CliRunner().invoke(schedule_command, arguments, catch_exceptions=False).stdout

    run("pause", "reports", "nightly", "--reason", "Audit week")
    assert "paused" in run("list")
    run("resume", "reports", "nightly", "--reason", "Done")
    (listed,) = json.loads(run("list", "--json"))
    assert (listed["name"], listed["next_run"][4:16]) == ("nightly", "-01-01T01:00")
