"""Finds the amount of a refund in a customer's or a reviewer's words."""

import re
from decimal import Decimal

from ..money import NUMBER, amounts

PAYING = r"\b(?:refund\w*|pay|amount|make it|give|offer|credit|reduce|lower|raise|increase|change it|should be)\b"
NOT_MONEY = r"(?! ?(?:%|(?:working )?(?:day|hour|week|word|sentence)))"


def claimed_refund(message: str, source: str) -> Decimal:
    """Zero unless the message leaves no doubt about the amount."""
    named = set(amounts(message))
    if source == "help/wrong-cash-amount":
        return max(named) - min(named) if len(named) == 2 else Decimal(0)
    return named.pop() if len(named) == 1 else Decimal(0)


def requested_refund(request: str, current: Decimal) -> Decimal | None:
    """None if the request leaves the refund alone."""
    # "$20, not $45" and "from $45 to $20" name the old amount too.
    request = re.sub(rf"\b(?:not|instead of|rather than|of the|from) \$?{NUMBER}", "", request.lower())
    clauses = re.split(r"[.,;:]\s|\s(?:so|but|and|because)\s", request)
    for clause in reversed(clauses):
        if re.search(r"\b(no|not|don.?t|never|remove|drop|without) (\w+ ){0,2}refund", clause):
            return Decimal(0)
        if re.search(rf"{PAYING}.*\bhalf\b|\bhalve\b", clause):
            return round(current / 2, 2)
        if re.search(PAYING, clause) and (named := amounts(clause) or _bare_numbers(clause)):
            return named[-1]
    if current and not re.search(r"mention|explain|tell|say|add", request) and len(named := amounts(request)) == 1:
        return named[0]
    return None


def _bare_numbers(clause: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in re.findall(NUMBER + NOT_MONEY, clause)]
