"""Text for a CSV file that a spreadsheet will open."""

import re

_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")  # the signs in full width too


def defused(text: str) -> str:
    """With a quote before it, where it would otherwise be taken for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
