import io
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import Field

from workflow.batches.readers.table import Conventions
from workflow.batches.rows import check_file, read_within_limit
from workflow.config import config
from workflow.definition.state import Input, State
from workflow.errors import Refused
from workflow.runtime.flow import Flow


class Claim(State):
    text: Input[str]
    order_id: Input[str] = Input("none")
    amount: Input[Annotated[Decimal, Field(ge=0)]] = Input(Decimal(0))
    refund_usd: Input[Decimal] = Input(Decimal(0))
    count: Input[int] = Input(1)
    day: Input[date | None] = Input(None)
    at: Input[datetime | None] = Input(None)
    urgent: Input[bool] = Input(False)
    tone: Input[Literal["plain", "warm"]] = Input("plain")
    tags: Input[list[str] | None] = Input(None)


def read(content, **conventions):
    content = content.encode() if isinstance(content, str) else content
    checked = check_file(Flow("claim", Claim), read_within_limit(io.BytesIO(content)), Conventions(**conventions))
    checked.refuse_if_bad()
    return [row.values for row in checked.rows]


def column(name, cells, separator=",", **conventions):
    lines = [f"text{separator}{name}", *(f'x{separator}"{cell}"' for cell in cells)]
    return [row.get(name) for row in read("\n".join(lines), **conventions)]


CLEAN = 'text,order_id,note\n"Hello, café",007,a\n"two\nlines",8,b\n'
SAVED = {
    "clean": CLEAN,
    "semicolons": 'text;order_id;note\nHello, café;007;a\n"two\nlines";8;b\n',
    "tabs": 'text\torder_id\tnote\nHello, café\t007\ta\n"two\nlines"\t8\tb',
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "headings as people write them": CLEAN.replace("text,order_id", "TEXT,Order ID"),
    "spaces after commas": 'text, order_id, note\n"Hello, café", 007, a\n"two\nlines", "8", b\n',
    "empty rows": "\n,,\n" + CLEAN.replace(",a\n", ",a\n\n,,\n  \n") + ",,\n",
    "title": 'Claims of "May", by hand,,\n\n' + CLEAN,
    "title that is an input's name": "Text\n" + CLEAN,
    "the same, with a subtitle": "Text\nExported in May\n" + CLEAN,
    "wrapped first heading": '"Order\n(ID)",text,note\n007,"Hello, café",a\n8,"two\nlines",b\n',
    "title with an open quote": '"Claims\n' + CLEAN,
    "Excel's separator line": "sep=,\n" + CLEAN,
    "empty last column": 'text,order_id,note,\n"Hello, café",007,a,\n"two\nlines",8,b\n',
    "copied from Markdown": f"```csv\n{CLEAN}```\n",
    "header repeated in another spelling": CLEAN.replace(",a\n", ",a\nText,Order ID,Note\n"),
    "header repeated": CLEAN.replace(",a\n", ",a\ntext,order_id,note\n"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert read(content) == [{"text": "Hello, café", "order_id": "007"}, {"text": "two\nlines", "order_id": "8"}]


def test_in_a_file_of_one_column_a_comma_is_text():
    rows = read('text\nHello, you\n"Yes; no"\ntext\n')
    assert [row["text"] for row in rows] == ["Hello, you", "Yes; no", "text"]


def test_spaces_inside_quotes_are_not_layout():
    assert read('text, order_id\n" a\n",  7 \n') == [{"text": " a\n", "order_id": "7"}]


def test_thousands_beside_smaller_whole_numbers_are_not_taken_for_decimals():
    with pytest.raises(Refused, match=r"Line 3: amount: '1.250' could mean"):
        column("amount", ["950", "1.250"])
    assert column("amount", ["950.000", "1.250"]) == [950, Decimal("1.25")]


def test_text_is_kept_as_it_is():
    assert read(f"text,note\n  =1+1 ,a\n{'x' * 200_000},b") == [{"text": "  =1+1 "}, {"text": "x" * 200_000}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_tells_the_encoding(encoding):
    content = ("\ufeff" + SAVED["tabs"].replace("\n", "\r\n")).encode(encoding)
    assert read(content) == read(content, encoding="cp1252") == read(CLEAN)


@pytest.mark.parametrize("encoding", ["klingon", "zlib"])
def test_an_encoding_must_be_one_for_text(encoding):
    with pytest.raises(Refused, match="not the name of a text encoding"):
        read(CLEAN, encoding=encoding)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('"Best" shop', '"Best" shop'),
        ('"Best, by far" or "worst"?', '"Best, by far" or "worst"?'),
        ('a 12" pipe', 'a 12" pipe'),
        ('"Best" ', "Best"),
        ('"""Best"" shop"', '"Best" shop'),
        ('="007"', "007"),
    ],
)
def test_a_cell_with_quotes_is_read_as_it_was_typed(cell, text, separator):
    rows = [("text", "order_id"), (cell, '"two\nlines"'), ('"two\nlines"', cell)]
    assert read("\n".join(map(separator.join, rows))) == [
        {"text": text, "order_id": "two\nlines"},
        {"text": "two\nlines", "order_id": text},
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "cp850"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    with pytest.raises(Refused, match=r"not UTF-8.*--encoding"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("amount", ["1.234", " 5 ", "1e3", ""], [Decimal("1.234"), 5, 1000, None]),
        ("amount", ["1,234", "1,234.50"], [1234, Decimal("1234.5")]),
        ("amount", ["1.234", "12,5", "1 234,50"], [1234, Decimal("12.5"), Decimal("1234.5")]),
        ("amount", ["$0.75", "$ 3", "$1,234.50", "\uff11\uff12"], [Decimal("0.75"), 3, Decimal("1234.5"), 12]),
        ("amount", ["12,50 €", "€1.234"], [Decimal("12.5"), 1234]),
        ("refund_usd", ["20,-", "$ 20.\N{EN DASH}", "20,-- $", "-20,-", "20.50-"], [20, 20, 20, -20, Decimal("-20.5")]),
        ("refund_usd", ["1.250,-", "1.250.-", "1,250.-"], [1250] * 3),
        ("count", ["(3)", "4-", "\N{MINUS SIGN}5"], [-3, -4, -5]),
        ("count", ["2.5E+03", "1.23456789E+08", "123456789012345678"], [2500, 123456789, 123456789012345678]),
        ("count", ["3.0", "1,234,567"], [3, 1234567]),
        ("day", ["03/04/2026", "25/04/2026"], [date(2026, 4, 3), date(2026, 4, 25)]),
        ("day", ["03/04/2026", "4/25/26"], [date(2026, 3, 4), date(2026, 4, 25)]),
        ("day", ["2026-04-03", "2026/04/03", "3 Apr 2026", "April 3, 2026"], [date(2026, 4, 3)] * 4),
        ("at", ["2026-04-03T10:00:00Z", "3 April 2026 12:00 +0200"], [datetime(2026, 4, 3, 10, tzinfo=UTC)] * 2),
        ("urgent", ["TRUE", "no", " Yes"], [True, False, True]),
        ("tone", ["Warm "], ["warm"]),
        ("tags", ['[""a"", ""b""]'], [["a", "b"]]),
    ],
)
def test_cells_become_values_of_their_inputs_type(name, cells, values):
    assert column(name, cells) == values


@pytest.mark.parametrize(
    ("name", "cell", "separator", "convention", "value"),
    [
        ("amount", "1,234", ",", {"decimal": "point"}, 1234),
        ("amount", "1.234", ";", {"decimal": "comma"}, 1234),
        ("amount", "1.250", "\t", {"decimal": "comma"}, 1250),
        ("amount", "1.250", "|", {"decimal": "point"}, Decimal("1.25")),
        ("count", "1.000", ",", {"decimal": "comma"}, 1000),
        ("day", "Mon 02/03/20", ",", {"dates": "day-first"}, date(2020, 3, 2)),
        ("day", "26/04/03", ",", {"dates": "year-first"}, date(2026, 4, 3)),
        ("day", "26/04/03", ",", {"dates": "day-first"}, date(2003, 4, 26)),
        ("at", "14:30 05/06/2026", ",", {"dates": "day-first"}, datetime(2026, 6, 5, 14, 30)),
        ("day", "03/04/2026", ",", {"dates": "day-first"}, date(2026, 4, 3)),
    ],
)
def test_a_cell_that_reads_two_ways_is_refused_until_the_way_is_named(name, cell, separator, convention, value):
    with pytest.raises(Refused, match=f"Line 2: {name}: '{cell}' could mean .* --{next(iter(convention))}"):
        column(name, [cell], separator)
    assert column(name, [cell], separator, **convention) == [value]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text\n\n", "no rows"),
        ("message,note\na,b", "no column named text. Line 1 has 'message', 'note'"),
        ("text,Text\na,b", "two columns are named text"),
        ('text,note\na,b\n"open,c\nd,e', "Line 3: a quoted cell"),
        ('text,note\n"a\nb",c\nHello, you,d', "Line 4: 3 cells under 2 headings"),
        ("text,note\na,b\nTotal: 1", "Line 3: only 1 of 2 cells"),
        ("text,note\n,b", "Line 2: text: the cell is empty"),
        ("text,amount\na,-1\nb,lots", "Line 2: amount: .* greater than .*\n  Line 3: amount: 'lots' is not a number"),
        ("text,count\na,1.5", "Line 2: count: .*integer"),
        ("text,day\na,46115", "not a whole date.*format the column as dates"),
        ("text,amount\na,$1\nb,£2", "Line 2: amount: .* mixes"),
        ("text,refund_usd\na,£2", "Line 2: refund_usd: '£2' is not in USD"),
        ("text,amount\na,15%", "percent sign"),
        ("text,order_id\na,1.23457E+17", "Line 2: order_id: .* lost its last digits"),
        ("text;count\na;1,23457E+11", "lost its last digits"),
        ("text,amount\na,1.23456789012346E+017", "lost its last digits"),
        ('{"text": 1.2345678901234568e+17}', "lost its last digits"),
        ('text,note\n"He said "hi" to me",b', "Line 2: a quoted cell"),
        ('text,note\n"a \\"b\\" c",b', "Line 2: a quoted cell"),
        ('text,note\n"open,a\n"Best" shop,b', "Line 2: a quoted cell"),
        ("text,count\na,10²", "not a number"),
        ("text,day\na,April 2026", "not a whole date"),
        ("text,at\na,3 April 2026 12:00 CST", "not a whole date"),
        ("text,tags\na," + "[" * 100_000, "not valid JSON"),
        ("text,count\n" + "a,x\n" * 25, "and 5 more"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_cause(content, message):
    with pytest.raises(Refused, match=message):
        read(content)


def test_a_currency_must_fit_one_that_any_word_of_the_name_gives():
    class Payment(State):
        sek_amount: Input[Decimal]

    checked = check_file(Flow("payment", Payment), "sek_amount\n€5".encode(), Conventions())
    assert [problem.text for problem in checked.problems] == ["'€5' is not in SEK."]


@pytest.mark.parametrize("limit", ["max_batch_rows", "max_batch_bytes"])
def test_a_file_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr("workflow.config._current", config().model_copy(update={limit: 10}))
    with pytest.raises(Refused, match=f"VIDIMA_{limit.upper()}"):
        read("text\n" + "a\n" * 11)


def test_a_column_of_another_name_can_be_chosen():
    assert read("text,Message\nsubject,body", columns={"text": "message"}) == [{"text": "body"}]
    with pytest.raises(Refused, match="no column named Ref"):
        read("text\na", columns={"order_id": "Ref"})


@pytest.mark.parametrize("row", ["," * 300, '"a\n",' * 60], ids=["on one line", "on many"])
def test_a_row_past_the_limit_is_refused_before_it_is_split(configure, row):
    configure(max_value_bytes=100)
    with pytest.raises(Refused, match="Line 2 starts a row of over 200"):
        read(f"text,note\n{row}")
