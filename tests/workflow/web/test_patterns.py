import pytest

from workflow.web.forms.patterns import without_pattern

UNDESCRIBED = "This is not in the expected form. Check it for typing mistakes and extra spaces."


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"^ORD-\d{6}$", "Write “ORD-”, then 6 digits."),
        (r"^[A-Z]{2,3}\.[0-9]+$", "Write 2 to 3 capital letters, then “.”, then 1 or more digits."),
        (r"^[a-z][A-Z0-9]{4,}$", "Write 1 small letter, then 4 or more capital letters or digits."),
        *((each, UNDESCRIBED) for each in (r"^a{2}$", r"^ab?$", r"^\d*$", "a|b", r"^[^@]+@.+$", r"^\d+?$", "")),
    ],
)
def test_a_pattern_is_described_exactly_or_not_at_all(pattern, words):
    assert without_pattern(f"String should match pattern '{pattern}'") == words
