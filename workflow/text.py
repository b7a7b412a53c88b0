"""Names, counts, money and durations as text for people to read."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal

_ACRONYMS = {"usd": "USD", "id": "ID", "url": "URL", "api": "API", "iban": "IBAN"}
_FIELD_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_DOT_IN_A_NAME = re.compile(r"(?<=[a-z])\.(?=[a-z])")


def label(name: object) -> str:
    """`refund_usd` becomes "Refund USD", and an agent's `clerk.turn` "Clerk · turn"."""
    parts = _DOT_IN_A_NAME.sub(" · ", str(name)).split("_")
    words = " ".join(_ACRONYMS.get(word, word) for word in parts if word)
    return words[:1].upper() + words[1:]


def as_words(text: str) -> str:
    """The label of a text that is written like a field's name. Any other is data, and stays as it is."""
    return label(text) if _FIELD_NAME.fullmatch(text) else text


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_of(count: int) -> str:
    """Such as "50 MiB" or "1.5 KiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{f'{count / scale:,.1f}'.removesuffix('.0')} {unit}"
    return count_of(count, "byte")


def dollars(amount: Decimal | None) -> str:
    """Never rounded: every digit of the amount, and at least two decimal places."""
    if amount is None:
        return "unknown"
    whole, _, fraction = f"{amount.copy_abs():,f}".partition(".")
    return f"{'-' if amount < 0 else ''}${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0)
    if seconds < 1:
        return f"{int(seconds * 1000)} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def fact_values(facts: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Each fact's name and its value as text; for a list, each of its items."""
    for name, value in facts.items():
        for item in value if isinstance(value, list) else [value]:
            yield name, item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
