"""Dollar amounts as people write them."""

import re
from decimal import Decimal

NUMBER = r"(?<!\d)(?<!\d[.,])((?:\d{1,3},\d{3}|\d{1,6})(?:\.\d{1,2})?)(?![.,]?\d)"
_DOLLARS = re.compile(rf"(?:\$|\bUSD) ?{NUMBER}|{NUMBER} ?(?:\$(?!\d)|dollars?\b|USD\b)", re.IGNORECASE)


def amounts(text: str) -> list[Decimal]:
    return [Decimal((before or after).replace(",", "")) for before, after in _DOLLARS.findall(text)]


def dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}"
