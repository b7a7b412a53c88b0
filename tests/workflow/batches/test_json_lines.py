import io
from datetime import date
from decimal import Decimal

import pytest

from audit.evals.cases import read_cases
from tests.workflow.batches.test_csv import read
from workflow.errors import Refused


def test_json_values_keep_their_type_and_text_is_read_as_in_a_cell():
    content = (
        '\ufeff{"Text": "a", "amount": 1.234, "order_id": 7, "tags": ["x"], "urgent": true, "other": {}}\r\n\r\n'
        '{"text": "", "amount": "12,5", "day": "25/04/2026", "tags": null}\r\n'
        '{"text": "c", "amount": 0.10000000000000000001}'
    )
    assert read(content) == [
        {"text": "a", "amount": Decimal("1.234"), "order_id": "7", "tags": ["x"], "urgent": True},
        {"text": "", "amount": Decimal("12.5"), "day": date(2026, 4, 25), "tags": None},
        {"text": "c", "amount": Decimal("0.10000000000000000001")},
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_and_eval_cases_read_the_same_however_they_were_saved(encoding, end):
    def saved(*lines):
        return end.join(["```jsonl", "# May", *lines, "```", ""]).encode(encoding)

    assert read(saved('{"text": "é"}', '{"text": "b"}')) == [{"text": "é"}, {"text": "b"}]
    cases = saved('{"name": "a", "input": {"text": "é"}}', '{"name": "b", "input": {}}')
    assert [case.input for case in read_cases(io.BytesIO(cases), "claim")] == [{"text": "é"}, {}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "b",}', "not one JSON object"),
        ('["b"]', "does not start with"),
        ('{"text": "b", "text": "c"}', "a key stands twice"),
        ('{"text": "b", "TEXT": "c"}', "two keys name this input"),
        ('{"text": "b", "amount": NaN}', "NaN is not a JSON value"),
        ('{"text": "b", "count": true}', "'true' is not a number"),
        ('{"text": "b", "count": 1e999999999}', "count: "),
        ('{"text": "b", "day": 1775174400}', "not a whole date"),
        ('{"text": ["b"]}', "the input is text"),
        ('{"text": "\\ud800"}', "text: "),
        ('{"amount": 1}', "text: the cell is empty"),
        ('{"text": ' + "[" * 100_000, "not one JSON object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(Refused, match=f"Line 2: .*{message}"):
        read('{"text": "a"}\n' + line)


@pytest.mark.parametrize(
    ("content", "message"), [('[\n {"text": "a"}\n]', "JSON array"), ('{\n "text": "a"\n}', "on one line of its own")]
)
def test_other_json_is_refused_with_what_to_do(content, message):
    with pytest.raises(Refused, match=message):
        read(content)
