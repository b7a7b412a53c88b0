import io
import zipfile
from datetime import date, datetime
from decimal import Decimal

import pytest
from openpyxl import Workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from tests.batches.test_reading import read
from workflow.errors import Refused


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, *edits):
    """`edits` are pairs of bytes to replace in its XML, for what openpyxl does not write."""
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            part = source.read(name)
            for old, new in edits:
                part = part.replace(old, new)
            target.writestr(name, part)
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
    assert [row["count"] for row in read(saved(book, *results))] == [1, 2]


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
