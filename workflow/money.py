"""Money is counted in whole nano-dollars, and is a Decimal of dollars at the edges."""

from decimal import ROUND_CEILING, Decimal, InvalidOperation

NANOS_PER_DOLLAR = 10**9
MAX_DOLLARS = 9_000_000  # canonical JSON holds integers up to 2**53


def dollars(amount: Decimal | str | int) -> Decimal:
    try:
        value = Decimal(str(amount))
        if 0 <= value <= MAX_DOLLARS:
            return value
    except InvalidOperation:
        pass
    raise ValueError(f"{amount!r} is not an amount of dollars from 0 to {MAX_DOLLARS:,}")


def to_nanos(usd: Decimal) -> int:
    return int((usd * NANOS_PER_DOLLAR).to_integral_value(ROUND_CEILING))


def from_nanos(nanos: int) -> Decimal:
    return Decimal(nanos) / NANOS_PER_DOLLAR


def usd_text(nanos: int) -> str:
    return f"{from_nanos(nanos):f}"
