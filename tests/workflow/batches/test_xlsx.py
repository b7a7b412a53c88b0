import csv
import io
import zipfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from openpyxl import Workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from tests.workflow.batches.test_csv import Claim, read
from workflow.batches.readers.table import HIDDEN, TOTAL, Conventions
from workflow.batches.rows import check_file
from workflow.errors import Refused
from workflow.runtime.flow import Flow

LIBREOFFICE = Path(__file__).with_name("workbooks")
CALCULATED = (b' fullCalcOnLoad="1"', b"")


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, *edits, rename=str):
    """`edits` are pairs of bytes to replace in its XML, for what openpyxl does not write."""
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            part = source.read(name)
            for old, new in edits:
                part = part.replace(old, new)
            target.writestr(rename(name), part)
    return file.getvalue()


@pytest.mark.parametrize("from_1904", [False, True])
def test_cells_are_read_as_a_person_sees_them(from_1904):
    header = [None, "Text", "Order ID", "amount", "day", "at", "urgent"]
    first = [None, "a_x000D_\nb", 7, 0.1 + 0.2, date(2026, 4, 3), datetime(2026, 4, 3, 10, 30), True]
    book = workbook(
        May=[
            ["Claims"],
            [],
            header,
            first,
            [],
            [None, date(2026, 4, 3), 12345678901.0, 1.234],
            [None, "c", None, "12,5"],
        ]
    )
    book["May"]["C4"].number_format = "000"
    if from_1904:
        book.epoch = CALENDAR_MAC_1904
    assert read(saved(book)) == [
        {"text": "a\nb", "order_id": "007", "amount": Decimal("0.3"), "day": first[4], "at": first[5], "urgent": True},
        {"text": "2026-04-03", "order_id": "12345678901", "amount": Decimal("1.234")},
        {"text": "c", "amount": Decimal("12.5")},
    ]


def test_a_merged_cell_belongs_to_each_of_its_rows():
    book = workbook(May=[["text", "tone"], ["a", "warm"], ["b"], ["c"]])
    book["May"].merge_cells("B2:B3")
    assert [row.get("tone") for row in read(saved(book))] == ["warm", "warm", None]


def test_a_formula_gives_its_saved_result_and_is_refused_without_one():
    book = workbook(May=[["text", "count"], ["a", 1], ["b", "=1+1"], ["c", "#DIV/0!"]])
    with pytest.raises(Refused, match=r"Line 3: count: its formula has no saved result.*\n.*Line 4: .*#DIV/0!"):
        read(saved(book))
    book["May"].delete_rows(4)
    results = [(b"</f>" + empty, b"</f><v>2</v>") for empty in (b"<v />", b"<v/>", b"<v></v>")]
    assert [row["count"] for row in read(saved(book, *results, CALCULATED))] == [1, 2]


@pytest.mark.parametrize(
    "mark", [[], [CALCULATED, (b"</sheetData>", b'</sheetData><sheetCalcPr fullCalcOnLoad="1"/>')]]
)
def test_a_placeholder_that_is_to_be_calculated_on_opening_is_no_result(mark):
    book = workbook(May=[["text", "count", "note"], ["a", 1, "=1+1"], ["b", "=1+1"]])
    with pytest.raises(Refused, match=r"started.\n  Line 3: count: its formula has no saved result"):
        read(saved(book, (b"<v />", b"<v>0</v>"), (b"<v></v>", b"<v>0</v>"), *mark))


def test_the_sheet_with_the_columns_is_read_and_two_such_are_a_question():
    book = workbook(Cover=[["Claims"]], Empty=[], May=[["text"], ["a"]], June=[["text"], ["b"]])
    with pytest.raises(Refused, match=r"Several sheets have these columns: May, June.*--sheet"):
        read(saved(book))
    assert read(saved(book), sheet="June") == [{"text": "b"}]
    book["June"].sheet_state = "hidden"
    assert read(saved(book)) == [{"text": "a"}]


def test_a_size_that_the_file_misstates_loses_no_row():
    assert len(read(saved(workbook(May=[["text"], ["a"], ["b"]]), (b'ref="A1:A3"', b'ref="A1:A1"')))) == 2


def test_a_workbook_past_a_limit_is_refused(configure):
    configure(max_batch_bytes=30_000, max_batch_rows=50)
    with pytest.raises(Refused, match="unpacks to over"):
        read(saved(workbook(May=[["text"], *[[f"{number}" + "a" * 30_000] for number in range(3)]])))
    with pytest.raises(Refused, match="holds over 30,000 characters"):
        read(saved(workbook(May=[["text"], *[["a" * 16_000]] * 2])))
    with pytest.raises(Refused, match="more than 50 rows"):
        read(saved(workbook(May=[["text"], *[["a"]] * 51])))


@pytest.mark.parametrize(
    ("content", "message"), [(b"PK\x03\x04 cut short", "not a readable xlsx"), (b"\xd0\xcf\x11\xe0", "old xls")]
)
def test_what_is_no_workbook_is_refused(content, message):
    with pytest.raises(Refused, match=message):
        read(content)


def checked(content):
    return check_file(Flow("claim", Claim), content.encode() if isinstance(content, str) else content, Conventions())


def formatted(name, *cells):
    book = workbook(May=[["text", name], *(["a", value] for value, _ in cells)])
    for line, (_, code) in enumerate(cells, 2):
        book["May"].cell(line, 2).number_format = code
    return [row[name] for row in read(saved(book))]


def test_a_text_input_gets_what_libreoffice_shows():
    with (LIBREOFFICE / "formats.csv").open(encoding="utf-8") as file:
        shown = [row["text"].strip() for row in csv.DictReader(file)]
    assert shown[0] == "04567-1234"
    assert [row["text"] for row in read((LIBREOFFICE / "formats.xlsx").read_bytes())] == shown


def test_a_filtered_workbook_with_a_total_that_libreoffice_saved():
    file = checked((LIBREOFFICE / "refunds.xlsx").read_bytes())
    assert not file.problems
    assert [list(row.values.values()) for row in file.rows] == [
        ["Late", "00003", date(2026, 4, 13), "warm", Decimal("16.99")],
        ["Broken", "00004", date(2026, 4, 14), "warm", Decimal(1275)],
        ["Lost", "00006", date(2026, 4, 16), "plain", Decimal(34)],
    ]
    assert file.table.left_out == {5: HIDDEN, 7: TOTAL}
    assert file.table.notes() == [
        "Left out 1 hidden row: line 5.",
        "Left out 1 total row: line 7.",
        "Numbers under refund_usd are read as the sheet shows them, rounded: line 3.",
        "Hidden sheets are not read: March.",
    ]


def test_the_csv_that_libreoffice_saved_from_it_loses_its_total_too():
    file = checked((LIBREOFFICE / "refunds.csv").read_bytes())
    assert [row.values["refund_usd"] for row in file.rows] == [Decimal("16.99"), 1275, 68, 34]
    assert (file.table.left_out, file.problems) == ({7: TOTAL}, [])


@pytest.mark.parametrize(
    ("name", "value", "code", "expected"),
    [
        ("refund_usd", 1234.5, '"$"#,##0.00', Decimal("1234.5")),
        ("refund_usd", -3, "[$USD] #,##0.00;([$USD] #,##0.00)", -3),
        ("refund_usd", -3, "0.00;[Red]0.00", -3),
        ("refund_usd", 0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', 0),
        ("refund_usd", 2.9985, "0.00", 3),
        ("amount", 1.25, "#,##0.000 [$€-407]", Decimal("1.25")),
        ("amount", 12, '0" kg"', 12),
        ("amount", 123456, "0.00E+00", 123456),
        ("amount", 1.5, "# ?/?", Decimal("1.5")),
        ("refund_usd", 1.5, "# ?/8", Decimal("1.5")),
        ("order_id", 46115, '[$-411]ggge"年"m"月"d"日"', "2026-04-03"),
        ("count", 7, "00000", 7),
        ("order_id", 1234, "000/00", "012/34"),
        ("order_id", 123456789012345, "General", "123456789012345"),
        ("order_id", 1.5, "[h]:mm", "36:00:00"),
        ("order_id", 0.4375, "h:mm AM/PM", "10:30:00"),
        ("day", datetime(2026, 4, 3, 10, 30), "mm/dd/yyyy", date(2026, 4, 3)),
        ("day", 46115, '[$-411]yyyy"年"m"月"d"日"', date(2026, 4, 3)),
        ("at", datetime(2026, 4, 3, 10, 30), "mm/dd/yyyy", datetime(2026, 4, 3, 10, 30)),
        ("urgent", 1, '"Yes";;"No"', True),
    ],
)
def test_a_formatted_cell_is_read_as_shown(name, value, code, expected):
    assert formatted(name, (value, code)) == [expected]


@pytest.mark.parametrize(
    ("name", "value", "code", "cause"),
    [
        ("amount", 0.15, "0%", "shows '15%' and holds 0.15.*percent sign"),
        ("amount", 15, '0"%"', "percent sign"),
        ("amount", 1234567, "#,##0,", "shows '1,235' and holds 1234567"),
        ("amount", 400, '0,"k"', "shows '0k' and holds 400"),
        ("amount", 1234, '0"."00', "shows '12.34' and holds 1234"),
        ("amount", 5, ";;;", "hides its value"),
        ("refund_usd", -5, "0;0", "shows '5' and holds -5"),
        ("refund_usd", 5, "\\-0", "shows '-5' and holds 5"),
        ("refund_usd", 5000, "[$¥-411]#,##0", "'¥5,000' is not in USD"),
        ("refund_usd", 50, '0.00 "kr"', "is not in USD"),
        ("refund_usd", 50, "[$R$-416] 0.00", "is not in USD"),
        ("order_id", 123456789012345678, "0", "keeps 15 digits"),
        ("count", date(2026, 1, 2), "d-mmm", "'2-Jan' is not a number"),
        ("day", -1, "yyyy-mm-dd", "is not a date"),
    ],
)
def test_a_cell_whose_format_changes_its_meaning_is_refused(name, value, code, cause):
    with pytest.raises(Refused, match=f"Line 2: {name}: .*{cause}"):
        formatted(name, (value, code))


def test_currencies_from_formats_and_from_text_may_not_mix():
    with pytest.raises(Refused, match=r"mixes \$ and €"):
        formatted("amount", (5, "[$€-407]0"), ("$5", "General"))


@pytest.mark.parametrize("amount", [100, "100"])
def test_an_amount_merged_over_several_rows_is_refused(amount):
    book = workbook(May=[["text", "amount"], ["a", amount], ["b"], ["c", 5]])
    book["May"].merge_cells("B2:B3")
    file = checked(saved(book))
    assert file.bad_lines == {2, 3}
    assert "merged over several rows (B2:B3)" in file.problems[0].text


def test_a_record_that_is_two_rows_tall_is_one_row_and_a_banner_is_none():
    book = workbook(May=[["text", "amount"], ["a", 100], [], ["Week 2"]])
    for cells in ("A2:A3", "B2:B3", "A4:B4"):
        book["May"].merge_cells(cells)
    file = checked(saved(book))
    assert [row.values for row in file.rows] == [{"text": "a", "amount": 100}]
    assert "merged across several columns (A4:B4)" in file.problems[0].text


def test_a_merged_date_that_was_typed_as_text_is_still_a_date():
    book = workbook(May=[["text", "day"], ["a", "25/04/2026"], ["b"]])
    book["May"].merge_cells("B2:B3")
    assert [row["day"] for row in read(saved(book))] == [date(2026, 4, 25)] * 2


def test_a_hidden_column_is_never_an_input():
    book = workbook(May=[["text", "amount", "note", "Amount"], ["a", 1, "b", 2]])
    book["May"].column_dimensions.group("B", "C", hidden=True)
    assert read(saved(book)) == [{"text": "a", "amount": 2}]
    book["May"].delete_cols(4)
    with pytest.raises(Refused, match=r"Column B \(amount\) is hidden"):
        read(saved(book))


def test_a_refusal_names_what_is_hidden():
    book = workbook(Cover=[["Claims"]], May=[["text"], ["a"]])
    book["May"].row_dimensions[2].hidden = True
    with pytest.raises(Refused, match="Left out 1 hidden row: line 2"):
        read(saved(book))
    book["May"].sheet_state = "hidden"
    with pytest.raises(Refused, match="Hidden sheets are not read: May"):
        read(saved(book))


@pytest.mark.parametrize(
    ("formula", "is_total"),
    [("=SUM(B2:B3)", True), ("=SUBTOTAL(109,Claims[amount])", True), ("=SUM(C2:C3)", False), ("=9-SUM(B2:B3)", False)],
)
def test_a_row_that_sums_its_own_column_is_a_total_whatever_its_label(formula, is_total):
    book = workbook(May=[["text", "amount"], ["a", 1], ["b", 2], ["To pay", formula]])
    file = checked(saved(book, (b"<v />", b"<v>3</v>"), (b"<v></v>", b"<v>3</v>"), CALCULATED))
    assert (len(file.rows), file.table.left_out) == ((2, {4: TOTAL}) if is_total else (3, {}))


@pytest.mark.parametrize(
    ("lines", "totals", "unsure"),
    [
        ("a;x;1,50|b;x;2|Gesamt:;;3,50", [4], []),
        ("a;x;$1|b;x;$2|;TOTAL;$3|c;x;$4", [4], []),
        ("a;x;1|b;x;2|North Total;;3|c;x;4|South Total;;4|Grand Total;;7", [4, 6, 7], []),
        ("a;x;1|b;x;2|Total;USD;3", [4], []),
        ("a;x;1|b;x;2|Total;;4", [], [4]),
        ("a;x;10.33|b;x;10.33|c;x;10.33|Total refunds;;31.00", [], [5]),
        ("a;x;10.33|b;x;10.33|North Total;;20.67|c;x;4", [], [4]),
        ("a;x;10.33|b;x;10.33|Total Wine;;20.70", [], []),
        ("Total;;4|a;x;1|b;x;2", [], [2]),
        ("Total due;;3|a;x;1|b;x;2", [], [2]),
        ("Total Wine;;4|a;x;1|b;x;2", [], []),
        ("a;x;1|b;x;2|Total;;3|Average;;1.5|Count;;2", [4], [5, 6]),
        ("a;x;4|b;x;6|Subtotal;;10|VAT 20%;;2|Total;;12", [4], [5, 6]),
        ("Ann;x;1|Ann;x;2|Ann Total;;3|Max;x;4|Max;x;5|Max Total;;9|Grand Total;;12", [4, 7, 8], []),
        ("a;x;1|b;x;2|Total;;3|Average;;1.5|c;x;4|d;x;5|Total;;9", [4, 8], [5]),
        ("Max;x;1|b;x;2|North Total;;3|Max Weber;x;4", [4], []),
        ("a;x;1|b;x;2|;;3", [], [4]),
        ("a;x;1|b;x;2|To pay;;3", [], [4]),
        ("a;;1|b;;2|c;;4|To pay;;7", [], [5]),
        ("a;x;1|b;x;2|To pay;;4", [], []),
        ("a;;1|b;;2|c;;3", [], []),
        ("a;x;1|Total;y;1|Total Wine;z;2|c;x;4", [], []),
        ("a;x;1|b;x;2|c;x;3", [], []),
        ("a;;1|Total;;5|c;;3", [], []),
    ],
)
def test_a_total_in_text_is_left_out_only_where_it_adds_up(lines, totals, unsure):
    file = checked("text;order_id;amount\n" + lines.replace("|", "\n"))
    assert (list(file.table.left_out), sorted(file.bad_lines)) == (totals, unsure)
    assert all("looks like a total" in problem.text for problem in file.problems)
    assert len(file.rows) == lines.count("|") + 1 - len(totals) - len(unsure)


def test_strict_ooxml_and_backslashes_in_names():
    book = workbook(May=[["text", "day"], ["a", date(2026, 4, 3)]])
    book.iso_dates = True
    old, new = b"http://schemas.openxmlformats.org/", b"http://purl.oclc.org/ooxml/"
    strict = [
        (old + b"spreadsheetml/2006/main", new + b"spreadsheetml/main"),
        (old + b"officeDocument/2006/relationships", new + b"officeDocument/relationships"),
    ]
    expected = [{"text": "a", "day": date(2026, 4, 3)}]
    assert read(saved(book, *strict)) == expected
    assert read(saved(book, rename=lambda name: name.replace("/", "\\"))) == expected


def test_empty_rows_count_towards_no_limit_and_shift_no_line(configure):
    configure(max_batch_bytes=200_000, max_batch_rows=50)
    empty = b"".join(b'<row r="%d" ht="12.8"><c r="A%d" s="0"/></row>' % (line, line) for line in range(3, 20_000))
    last = b'<row><c t="inlineStr"><is><t>b</t></is></c></row></sheetData>'
    file = checked(saved(workbook(May=[["text"], ["a"]]), (b"</sheetData>", empty + last)))
    assert [(row.line, row.values["text"]) for row in file.rows] == [(2, "a"), (20_000, "b")]
