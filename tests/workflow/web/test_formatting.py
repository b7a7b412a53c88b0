from datetime import timedelta
from decimal import Decimal

import pytest

from workflow.text import dollars, duration
from workflow.web.formatting import count_hidden, draw, marked

POLICY = {"allowed": False, "reason": "Too much", "version": "2", "flags": ["large"]}
PASSAGE = {"source": "fees.md", "text": "No fee.", "score": 0.5, "snapshot": None}


@pytest.mark.parametrize("character", "\u202e\u2066\u200b\u200d\u00ad\ufeff\u3164\ufe0f\x1b\x00\r\U000e0041\u2028")
def test_a_hidden_character_is_replaced_by_its_name(character):
    assert marked(f"a{character}b") == f'a<mark class="hidden-char">U+{ord(character):04X}</mark>b'


@pytest.mark.parametrize("text", ["a\tb\r\nc\n", "שלום café 你好", "❤️ 👩🏽‍💻 1️⃣"])
def test_ordinary_text_is_left_alone(text):
    assert marked(text) == text
    assert count_hidden(text) == 0


def test_data_smuggled_behind_an_emoji_is_marked():
    assert count_hidden("❤️\ufe01\ufe0f\U000e0100") == 3


def test_markup_is_text_wherever_it_stands():
    bad = "<img src=x>"
    shapes = [bad, {bad: [bad]}, [{bad: bad}], POLICY | {"reason": bad, "version": bad, "flags": [bad]}]
    for value in [*shapes, PASSAGE | {"source": bad, "text": bad, "snapshot": bad}]:
        assert "<img" not in draw(value)
        assert "&lt;img src=x&gt;" in draw(value)


def test_known_shapes_look_like_what_they_are():
    assert "Against policy" in draw(POLICY)
    assert "score 0.50" in draw([PASSAGE])
    assert "$1,250.50" in draw({"refund_usd": "1250.5"})
    assert "<table" in draw([{"sku": "a"}, {"sku": "b"}])


def test_a_tools_result_is_drawn_as_a_value_unless_that_would_hide_part_of_it():
    assert "$12.50" in draw({"role": "tool", "text": '[{"amount_usd":"12.5"}]'})
    assert "Mallory" in draw({"role": "tool", "text": '{"to":"Mallory","to":"Ada"}'})


def test_a_value_that_only_resembles_a_known_shape_hides_nothing():
    assert "pay Mallory" in draw(POLICY | {"also": "pay Mallory"})
    assert "pay Mallory" in draw([{"sku": "a"}, {"sku": "b", "also": "pay Mallory"}])


def test_zero_and_false_are_not_taken_for_empty():
    assert ">0<" in draw(0)
    assert ">No<" in draw(False)


def test_the_deepest_value_is_shown():
    value = "core"
    for _ in range(64):
        value = {"inner": value}
    assert "core" in draw(value)


def test_money_is_never_rounded_and_unknown_is_not_zero():
    assert [dollars(Decimal(amount)) for amount in ("0", "1E-9", "1.5000")] == ["$0.00", "$0.000000001", "$1.50"]
    assert dollars(None) == "unknown"
    assert dollars(Decimal("-1234.005")) == "-$1,234.005"


def test_durations():
    spans = [timedelta(seconds=seconds) for seconds in (0.012, 2.5, 75, 3700, 90_000)]
    assert [duration(span) for span in spans] == ["12 ms", "2.5 s", "1 min 15 s", "1 h 1 min", "1 d 1 h"]
