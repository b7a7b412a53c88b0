import html
import re
from datetime import timedelta

import pytest
from pytest_django.asserts import assertContains

from tests.audit.views.letters import Letters
from tests.harness import BEN, run
from vidima import END, START, Append, Flow, Input, Patch, State
from workflow.store import clock


def found(client, query=None, url="/audit/"):
    return {row.thread.id for row in client.get(url, query).context["rows"]}


def test_references_that_look_like_numbers_are_told_apart(letters, auditor):
    references = ["420902109405511899223197428490", "420902109405511899223197428491", "00123", "123"]
    threads = {text: letters.run(text=text) for text in references}
    for text, thread in threads.items():
        assert found(auditor, {"fact": "text", "value": text}) == {thread.id}


def test_each_filter_finds_its_threads(letters, auditor, midday):
    plain = letters.run(text="A late  Parcel", owed_usd="18.40")
    dear = letters.run(text="dear", model="large", bad_replies=1)
    odd = letters.run(text="odd", model="odd")
    clock.shift += timedelta(days=3)
    signed, waiting = (letters.run(text="legal", needs_signing=True) for _ in range(2))
    signed.decide(by=BEN)
    memo = Letters("memos").run_with_a_lost_call(text="memo")
    today, everyone = memo.created_at.date(), [plain, dear, odd, signed, waiting, memo]

    for query, expected in [
        ({}, everyone),
        ({"flow": "memos"}, [memo]),
        ({"flow": "gone"}, []),
        ({"version": 1}, everyone),
        ({"version": 2}, []),
        ({"status": "waiting_for_human_review"}, [waiting]),
        ({"since": today - timedelta(days=1)}, [signed, waiting, memo]),
        ({"until": today - timedelta(days=1)}, [plain, dear, odd]),
        ({"since": "0001-01-01", "until": "9999-12-31"}, everyone),
        ({"node": "sign"}, [signed, waiting]),
        ({"edge": "sign approved send"}, [signed]),
        ({"fact": "text", "value": " a late parcel"}, [plain]),
        ({"fact": "owed_usd", "value": "18.4"}, [plain]),
        ({"fact": "owed_usd", "value": "dear"}, []),
        ({"prompt": "draft@3"}, everyone),
        ({"prompt": "draft@2"}, []),
        ({"model": "large"}, [dear]),
        ({"reviewer": "ben"}, [signed]),
        ({"min_cost": f"${dear.cost_usd:f}"}, [each for each in everyone if each.cost_nanos >= dear.cost_nanos]),
        ({"max_cost": "5"}, [each for each in everyone if each is not odd]),
        ({"had": "retry"}, [dear, memo]),
        ({"had": "lost"}, [memo]),
        ({"had": "unpriced"}, [odd]),
        ({"node": "sign", "status": "completed", "model": "small"}, [signed]),
    ]:
        assert found(auditor, query) == {each.id for each in expected}, query
        total = auditor.get("/audit/costs/", query).context.get("total")
        assert (total.total if total else 0) == sum(each.cost_nanos for each in expected), query
        assert auditor.get("/audit/paths/", query).status_code == 200


def test_a_vote_that_leaves_its_thread_waiting_is_found_by_its_reviewer(db, auditor):
    thread = Letters(quorum=2).run(needs_signing=True)
    assert found(auditor, {"reviewer": "ben"}) == set()
    thread.answer("approved", by=BEN)
    assert found(auditor, {"reviewer": "ben", "status": "waiting_for_human_review"}) == {thread.id}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"since": "03/04/2026"}, "Enter a valid date"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "ends before it starts"),
        ({"min_cost": "0,05"}, "Write dollars with a point"),
        ({"max_cost": "NaN"}, "Write dollars with a point"),
        ({"version": 10**30}, "less than or equal"),
        ({"value": "refund"}, "Choose the fact"),
        ({"model": "a\0b"}, "Null characters"),
    ],
)
def test_a_filter_that_cannot_be_read_says_why_and_finds_nothing(letters, auditor, query, message):
    letters.run()
    for page in ("", "paths/", "costs/", "export/"):
        response = auditor.get(f"/audit/{page}", {**query, "rows": "calls", "format": "csv"})
        assertContains(response, message, status_code=400)
        assert b"parcel" not in response.content


def test_each_path_and_edge_opens_its_threads(letters, auditor):
    straight = {letters.run().id for _ in range(3)}
    looped = letters.run(rounds=3)

    page = auditor.get("/audit/paths/")
    ways = [(way.choices, way.share, way.endings, found(auditor, url=way.href)) for way in page.context["ways"].rows]
    assert ways == [
        ([("done", 1)], "75%", [("completed", 3)], straight),
        ([("again", 2), ("done", 1)], "25%", [("completed", 1)], {looped.id}),
    ]
    (link,) = re.findall(r'<a href="([^"]*again[^"]*)"[^>]*>.*?again 25%', page.context["picture"])
    assert found(auditor, url=html.unescape(link)) == {looped.id}


class Pile(State):
    pages: Input[list[int]]
    read: Append[int]


def test_maps_of_any_size_are_one_path(db, auditor):
    flow = Flow("pile", Pile)
    nodes = []
    for name in ("plan", "skim", "gather"):

        def node(pile, ctx):
            return Patch()

        node.__name__ = name
        nodes.append(flow.pure()(node))
    plan, skim, gather = nodes
    flow.chain(START, plan)
    flow.map(plan, over=Pile.pages, to=skim, join=gather)
    flow.chain(skim, gather, END)
    threads = [run(flow, pages=list(range(size))) for size in (1, 4, 0)]

    ways = auditor.get("/audit/paths/").context["ways"].rows
    assert [(way.threads, way.nodes) for way in ways] == [(2, ["plan", "skim", "gather"]), (1, ["plan", "gather"])]
    for move in threads[1].moves:
        assert auditor.get(f"/audit/threads/{threads[1].id}/branches/{move.seq}/").status_code == 200


def test_an_empty_site_says_what_will_come(db, auditor):
    for page in ("", "paths/", "costs/", "readings/"):
        assertContains(auditor.get(f"/audit/{page}"), " yet</h2>")
