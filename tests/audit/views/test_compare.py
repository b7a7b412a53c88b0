"""Why a thread cost more than its flow's median."""

import pytest
from pytest_django.asserts import assertContains


@pytest.fixture
def explain(letters, auditor):
    usual = [letters.run() for _ in range(3)]

    def causes_of(thread):
        page = auditor.get(f"/audit/threads/{thread.id}/cost/").context
        causes = [cause for cause, _ in page["causes"]]
        assert page["median"].thread.id in {each.id for each in usual}
        assert sum(cause.nanos for cause in causes) == thread.cost_nanos - usual[0].cost_nanos
        return causes

    return causes_of


@pytest.mark.parametrize(
    ("values", "title", "detail"),
    [
        ({"rounds": 4}, "Extra rounds", "4 rounds against 1"),
        ({"bad_replies": 2}, "Retries", "2 calls against 0"),
        ({"text": "long " * 400}, "A longer prompt", "an average prompt of 503 tokens against 7"),
        ({"model": "large"}, "Another model", "large against small"),
    ],
)
def test_each_kind_of_cause_is_named(letters, explain, values, title, detail):
    (cause,) = explain(letters.run(**values))
    assert (cause.title.removesuffix(" and reply"), cause.node) == (title, "draft")
    assert detail in cause.detail


def test_a_lost_call_is_not_blamed_on_the_retry_that_replaced_it(letters, explain):
    assert [cause.title for cause in explain(letters.run_with_a_lost_call())] == ["Lost calls"]


def test_several_causes_add_up_to_the_difference_largest_first(letters, explain):
    causes = explain(letters.run(rounds=3, bad_replies=1, model="large", text="y" * 333))
    assert [cause.title for cause in causes] == ["Retries", "Another model", "Extra rounds"]


def test_unknown_prices_make_no_median_and_no_saving(letters, auditor):
    odd = letters.run(model="odd")
    assertContains(auditor.get(f"/audit/threads/{odd.id}/cost/"), "There is no median")
    letters.run()
    page = auditor.get(f"/audit/threads/{odd.id}/cost/")
    assertContains(page, "has no known price")
    assert b"Why it cost less" not in page.content
