"""Amounts as spreadsheets show them: `$0.75`, `12,50 €`, `(3.00)`."""

import re

_CODES = ("USD", "EUR", "GBP", "JPY", "INR", "CHF", "CAD", "AUD")
_SIGNS = {"$": ("USD", "CAD", "AUD"), "€": ("EUR",), "£": ("GBP",), "¥": ("JPY",), "₹": ("INR",)}
_CURRENCY = "|".join([*_CODES, *map(re.escape, _SIGNS)])
_AT_EITHER_END = re.compile(rf"^([-+(]?)\s?({_CURRENCY})\s?|\s?({_CURRENCY})(\)?)$")


def split_currency(text: str) -> tuple[str, str]:
    """The number alone, with a minus for an accountant's brackets, and its currency if it shows one."""
    found = _AT_EITHER_END.search(text)
    number = _AT_EITHER_END.sub(r"\1\4", text, count=1)
    if number.startswith("(") and number.endswith(")"):
        number = f"-{number[1:-1]}"
    if not any(map(str.isdigit, number)):
        return text, ""
    return number, (found[2] or found[3]) if found else ""


def currency_clash(currency: str, name: str, column: set[str]) -> str | None:
    """Why an amount in `currency` cannot stand in this input's column. The sign is dropped, so it must say nothing."""
    named = name.rpartition("_")[2].upper()
    if named in _CODES:
        return None if named in _SIGNS.get(currency, (currency,)) else f"is not in {named}"
    return f"is in a column that mixes {' and '.join(sorted(column))}" if len(column) > 1 else None
