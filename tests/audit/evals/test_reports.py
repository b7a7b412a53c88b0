"""A comparison says "same" only where it knows that nothing differs."""

from datetime import datetime
from itertools import cycle
from typing import Any
from zoneinfo import ZoneInfo

import pytest

from audit.evals.reports import Comparison
from audit.models import EvalResult, EvalRun
from tests.harness import run
from vidima import END, START, Flow, Input, Replace, State

pytestmark = pytest.mark.sqlite


@pytest.fixture
def compare(desk, vidima):
    """`compare(before, after)` makes two live runs of one case, each with these replies in turn."""
    thread = run(desk.flow, text="Hello")
    vidima("case", "add", thread.id)

    def compare(*sides, then=lambda: None):
        for texts in sides:
            replies = cycle({"text": text, "citations": ["help/fees"]} for text in texts)
            desk.reply = replies.__next__
            vidima("eval", "desk", "--live", "--repeat", len(texts))
        then()
        return Comparison(*EvalRun.objects.order_by("id")).pairs[0]

    compare.thread = thread
    return compare


def drop_outputs():
    for result in EvalResult.objects.all():
        del result.details["outputs"]
        result.save()


def test_another_reply_is_a_change_and_the_page_shows_it(compare, person, client_of):
    pair = compare(["It takes two days."], ["It takes <b>ten</b> days."])
    assert (pair.change, [where for where, _ in pair.differences]) == ("changed", ["Reply, Text"])
    before, after = EvalRun.objects.order_by("id")
    page = client_of(person("otto", "operator")).get("/evals/compare/", {"before": before.id, "after": after.id})
    assert "<del>two </del><ins>&lt;b&gt;ten&lt;/b&gt; </ins>" in page.text


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [(["A a"], ["A a"], "same"), (["A a", "B b"], ["B b", "A a"], "same"), (["A a"], ["A a", "B b"], "changed")],
)
def test_every_repeat_counts(compare, before, after, change):
    pair = compare(before, after)
    assert (pair.change, bool(pair.differences)) == (change, change == "changed")


def test_a_field_that_no_gate_shows_counts(compare):
    def reword_policy():
        result = EvalResult.objects.latest("id")
        result.details["outputs"]["policy"]["reason"] = "rule 8"
        result.save()

    assert [where for where, _ in compare(["A a"], ["A a"], then=reword_policy).differences] == ["Policy, Reason"]


@pytest.mark.parametrize(("after", "change"), [("A a", "unknown"), ("B b", "changed")])
def test_results_stored_without_their_outputs_are_never_the_same(compare, after, change):
    assert compare(["A a"], [after], then=drop_outputs).change == change


def test_erased_results_are_never_the_same(compare, vidima):
    pair = compare(["A a"], ["A a"], then=lambda: vidima("erase", compare.thread.id, "--reason", "Asked to"))
    assert pair.change == "unknown"


class Loose(State):
    flag: Replace[Any]
    note: Replace[str | None]


def test_threads_and_replays_tell_true_from_one_and_null_from_unset(transactional_db, person, client_of, vidima):
    flow, patches = Flow("loose", Loose), [Loose.flag.set([1]) | Loose.note.set(None)]

    @flow.pure(writes=[Loose.flag, Loose.note])
    def write(state, ctx):
        return patches[-1]

    flow.chain(START, write, END)
    first = run(flow)
    patches.append(Loose.flag.set([True]))
    page = client_of(person("aud", "auditor")).get("/audit/compare/", {"thread": [first.id, run(flow).id]})
    assert ([name for name, _ in page.context["differing"]], "Not set" in page.text) == (["flag", "note"], True)
    assert "flag[0] was 1, and is now true" in vidima("replay", first.id).stdout


class Meeting(State):
    asked: Input[datetime]
    booked: Replace[datetime]


def test_a_zoned_time_makes_a_case_that_passes_and_another_zone_is_a_change(transactional_db, vidima):
    flow, zones = Flow("meeting", Meeting, facts=[Meeting.booked]), ["Europe/Berlin"]

    @flow.pure(writes=[Meeting.booked])
    def book(meeting, ctx):
        return Meeting.booked.set(meeting.asked.astimezone(ZoneInfo(zones[-1])))

    check = flow.gate("check", subject=Meeting.booked)
    flow.chain(START, book, check)
    flow.outcomes(check, approved=END, rejected=END)
    thread = run(flow, asked=datetime(2026, 3, 1, 9, tzinfo=ZoneInfo("Europe/Berlin")))
    thread.decide("approved")
    vidima("case", "add", thread.id)
    assert vidima("eval", "meeting").exit_code == vidima("replay", thread.id).exit_code == 0

    zones.append("Europe/Paris")
    vidima("eval", "meeting")
    pair = Comparison(*EvalRun.objects.order_by("id")).pairs[0]
    assert (pair.change, "Europe/Paris" in pair.differences[0][1]) == ("changed", True)
    assert "Europe/Paris" in vidima("replay", thread.id).stdout
