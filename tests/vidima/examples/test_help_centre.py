from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidima.examples.support import help_centre
from vidima.examples.support.help_centre import articles, search, snapshot


@pytest.mark.parametrize(
    ("question", "source"),
    [
        ("The cafe billed me twice for one lunch", "charged-twice"),
        ("my kid is 12, is that old enough?", "age-limit"),
        ("A cash machine swallowed it", "swallowed-card"),
        ("CONTACTLESS WON\u2019T TAP", "contactless"),
        ("cards expiring in May: renewing them", "card-expiry"),
        ("what's the topup maximum", "top-up-limits"),
    ],
)
def test_a_question_finds_its_article(question, source):
    assert search(question)[0].source == f"help/{source}"


def test_every_article_is_whole_and_is_found_by_its_title():
    assert len(articles()) >= 35
    for path in help_centre.ARTICLES.iterdir():
        assert path.read_text("utf-8").split("\n\n")[-1].startswith("Keywords: "), path.name
    for article in articles():
        assert article.body
        assert article.source in [passage.source for passage in search(article.title)]


def test_passages_come_best_first_with_their_snapshot_and_without_keywords():
    passages = search("fee for a cash withdrawal")
    assert len(passages) == 3
    assert passages[0].score > passages[1].score > passages[2].score > 0
    assert {passage.snapshot for passage in passages} == {snapshot()}
    assert passages[0].text.startswith("Fees on cash withdrawals\n\n")
    assert "Keywords" not in passages[0].text


def test_an_edit_changes_the_snapshot(monkeypatch):
    before, (first, *rest) = snapshot(), articles()
    monkeypatch.setattr(help_centre, "articles", lambda: (first._replace(body="Edited."), *rest))
    assert snapshot.__wrapped__() != before


@pytest.mark.parametrize("query", ["", "  \n", "?!", "the of", "zzyzx", "銀行", "\0"])
def test_nothing_to_match_finds_nothing(query):
    assert search(query) == []


@pytest.mark.parametrize(
    "query", ['"contactless', "contactless*", "-contactless", "^contactless AND (", "x:contactless"]
)
def test_query_syntax_is_only_text(query):
    assert search(query) == search("contactless")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text())
def test_any_text_can_be_searched_for(noise):
    assert search(f"contactless {noise}")


def test_threads_search_at_once():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(search, ["blocked PIN"] * 64)) == [search("blocked PIN")] * 64
