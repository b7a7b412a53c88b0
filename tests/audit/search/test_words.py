import pytest

from audit.search.words import excerpt, terms_in, terms_of_query
from workflow.errors import Refused

pytestmark = pytest.mark.sqlite


def finds(query, text):
    return bool(terms := terms_of_query(query)) and terms <= terms_in(text)


def test_what_a_query_finds():
    found = [
        ("muller", "Frau MÜLLER"),
        ("Müller", "Mu\u0308ller"),
        ("strasse", "Straße"),
        ("soren lodz", "Søren of Łódź"),
        ("istanbul", "İSTANBUL"),
        ("ΟΔΟΣ", "οδός"),
        ("o'brien", "O\u2019Brien"),
        ("meier", "Mei\u00ader"),
        ("meier anna", "Anna, or Mrs (Meier)."),
        ("0042", "INV-2024-0042"),
        ("#inv-2024-0042,", "https://example.com/bills/INV-2024-0042?paid=1"),
        ("4411", "order_4411"),
        ("a.b.c.d.e@example.com", "<A.B.C.D.E@example.com>"),
        ("田中", "昨日田中さんに返金しました"),
        ("김민수", "김민수님께"),
        ("हिन्दी", "यह हिन्दी है"),
        ("है", "यह हिन्दी है।"),
        ('"refund" NOT* (OR)', "refund or not"),
        ("after", "before\0after"),
    ]
    missed = [
        ("ann", "Anna"),
        ("ann*", "Anna"),
        ("anna OR tom", "Anna"),
        ("anna meier", "Anna Schmidt"),
        ("INV-2024-0042", "INV-2024-0001 and ORD-2024-0042"),
        ("anna.meier@example.com", "anna.meier@example.org, tom.meier@example.com"),
        ("18.40", "18 of 40"),
        ("田中", "中田"),
        ("अमित", "अमिता"),
        ("रवि", "रवीना"),
        ("ரவி", "ரவை"),
        ("%", "50%"),
    ]
    assert [pair for pair in found if not finds(*pair)] == []
    assert [pair for pair in missed if finds(*pair)] == []


def test_a_long_query_is_refused():
    with pytest.raises(Refused, match="at most 200"):
        terms_of_query("a " * 101)


def test_an_excerpt_shows_the_whole_word_as_it_was_written():
    text = "Annabel " + "x " * 20 + "wrote to ÁNNA, twice"
    assert excerpt(text, {"anna"}) == ("…x x x x wrote to", "ÁNNA,", "twice")
    assert excerpt("Annabel", {"anna"}) is None
