"""Totals on pages equal the sum of the calls, exactly, whatever has happened to them."""

import random
from datetime import timedelta

import pytest
from django.db.models import Sum
from pytest_django.asserts import assertContains

from audit.index import update
from audit.index.check import check_index
from audit.models import DailyCost, Unindexed
from audit.views import search
from tests.audit.views.letters import Letters
from tests.harness import in_parallel, pass_time, start, work
from workflow.models import Call, Thread
from workflow.store import clock


def spent(calls=Call.objects):
    return calls.exclude(status="running").aggregate(nanos=Sum("cost_nanos", default=0))["nanos"]


def assert_pages_add_up(client):
    check_index()
    costs = client.get("/audit/costs/").context
    assert costs["total"].total == spent()
    assert costs["total"].lost == spent(Call.objects.filter(status="lost"))
    assert costs["total"].unpriced == Call.objects.filter(cost_nanos=None).count()
    for lines in (costs["over_time"], *(lines for _, lines in costs["breakdowns"])):
        assert sum(line.amount.total for line in lines) == spent()
    listed = client.get("/audit/").context["totals"]
    assert (listed["count"], listed["nanos"]) == (Thread.objects.count(), spent())
    for flow in set(Thread.objects.values_list("flow", flat=True)):
        ways = client.get("/audit/paths/", {"flow": flow}).context["ways"].rows
        assert sum(way.nanos for way in ways) == spent(Call.objects.filter(thread__flow=flow))
        assert sum(way.threads for way in ways) == Thread.objects.filter(flow=flow).count()


def test_totals_hold_through_any_mix_of_threads(letters, auditor):
    chance, flows, waiting = random.Random(6), [letters, Letters("memos")], []
    for turn in range(24):
        values = {
            "text": "x" * chance.randrange(1, 400),
            "rounds": chance.randint(1, 3),
            "model": chance.choice(["small", "small", "large", "odd"]),
            "bad_replies": chance.choice([0, 0, 1, 3]),
            "needs_signing": chance.random() < 0.5,
        }
        flow = chance.choice(flows)
        thread = flow.run_with_a_lost_call(**values) if turn % 5 == 0 else flow.run(**values)
        waiting += [thread] if thread.requests() else []
        if turn % 4 == 3:
            assert_pages_add_up(auditor)
            if waiting:
                waiting.pop(0).decide(chance.choice(["approved", "rejected"]), comment="Seen")
            clock.shift += timedelta(days=turn * 2)  # from bars for days to bars for weeks
    assert_pages_add_up(auditor)
    assert not DailyCost.objects.filter(calls__lte=0).exists()


def test_retries_and_lost_calls_stand_apart_and_an_unknown_price_is_not_zero(letters, auditor):
    retried, crashed = letters.run(bad_replies=1), letters.run_with_a_lost_call()
    letters.run(model="odd")
    (first, second), (lost, third) = ([call.cost_nanos for call in each.calls()] for each in (retried, crashed))

    page = auditor.get("/audit/costs/")
    total = page.context["total"]
    assert (total.first, total.retry, total.lost, total.unpriced) == (first, second + third, lost, 1)
    assertContains(page, "Total of known prices")
    assertContains(auditor.get("/audit/", {"model": "odd"}), '<span id="total">unknown</span>')


def test_a_reply_that_comes_after_its_thread_has_ended_replaces_the_estimate(letters, auditor):
    thread, estimates = start(letters.flow), []

    def stall():
        pass_time(minutes=5)
        work()
        assert_pages_add_up(auditor)
        estimates.append((thread.status, spent()))

    letters.during_call.append(stall)
    thread.claim(letters.flow).perform()

    assert estimates[0][0] == "completed"
    assert spent() < estimates[0][1]
    assert_pages_add_up(auditor)


def test_a_running_thread_counts_though_it_has_left_no_mark(letters, auditor):
    thread = start(letters.flow, rounds=3)
    for _ in range(2):
        thread.claim(letters.flow).perform().commit()
        assert not Unindexed.objects.exists()
        assert_pages_add_up(auditor)
    update.update_index()
    work()
    update.update_index()
    assert DailyCost.objects.get().cost_nanos == spent()


@pytest.mark.django_db(transaction=True)
def test_catching_up_in_two_places_while_threads_run_counts_nothing_twice(letters, auditor):
    for _ in range(12):
        start(letters.flow, rounds=2)

    def read_on():
        for _ in range(8):
            update.catch_up()

    assert in_parallel(work, read_on, read_on) == [None] * 3
    assert_pages_add_up(auditor)


def test_a_page_says_when_it_is_behind_and_the_index_can_be_built_again(letters, auditor, monkeypatch):
    monkeypatch.setattr(update, "_BATCH_SIZE", 1)
    for _ in range(6):
        letters.run()
    assertContains(auditor.get("/audit/costs/"), "do not include them all yet")
    assert not auditor.get("/audit/costs/").context["is_behind"]

    DailyCost.objects.update(cost_nanos=1)
    update.rebuild()
    assert_pages_add_up(auditor)


def test_many_threads_that_the_daily_sums_cannot_answer_for_are_added_up_on_request(letters, auditor, monkeypatch):
    monkeypatch.setattr(search, "MAX_SUMMED_THREADS", 1)
    letters.run(), letters.run(), letters.run(model="large")
    assertContains(auditor.get("/audit/costs/", {"model": "small"}), "Add them all up")
    assert len(auditor.get("/audit/", {"model": "small"}).context["rows"]) == 2
    for query in ({"model": "small", "all": 1}, {"model": "large"}):
        total = auditor.get("/audit/costs/", query).context["total"].total
        assert total == spent(Call.objects.filter(model=query["model"]))
