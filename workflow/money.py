"""Converts between Decimal dollars, which users see, and whole nano-dollars, which are stored."""

from decimal import ROUND_CEILING, Context, Decimal

NANOS_PER_DOLLAR = 10**9
MAX_DOLLARS = 9_000_000  # canonical JSON holds integers up to 2**53


def dollars(amount: Decimal | str | int) -> Decimal:
    value = Decimal(str(amount), Context(traps=[]))  # NaN for text that is not a number
    if not (value.is_finite() and 0 <= value <= MAX_DOLLARS):
        raise ValueError(f"{amount!r} is not an amount of dollars from 0 to {MAX_DOLLARS:,}")
    return value


def to_nanos(usd: Decimal) -> int:
    return int((usd * NANOS_PER_DOLLAR).to_integral_value(ROUND_CEILING))


def from_nanos(nanos: int) -> Decimal:
    return Decimal(nanos) / NANOS_PER_DOLLAR


def usd_text(nanos: int) -> str:
    return f"{from_nanos(nanos):f}"
