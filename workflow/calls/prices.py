"""Token counts, prices, and the cost of a call."""

import re
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any, Protocol

from workflow.money import dollars, to_nanos

MAX_TOKENS = 10**8  # far above any context window, and within an integer column

TOKENS_PER_RATE = 1_000_000
# A word of Latin, Greek or Cyrillic letters, three digits, or four Chinese, Japanese or Korean characters.
_TOKEN_OR_MORE = re.compile(r"[A-Za-z'\xc0-\u052f]{1,20}|[0-9]{1,3}|[\u3040-\ud7af]{1,4}")


@dataclass(frozen=True)
class Usage:
    """The tokens of one call. The two totals include their parts, whichever way a provider reports them."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {name: n for name, n in asdict(self).items() if n and name not in ("input_tokens", "output_tokens")}

    @property
    def is_valid(self) -> bool:
        return (
            all(type(count) is int and 0 <= count <= MAX_TOKENS for count in asdict(self).values())
            and self.input_tokens >= max(1, self.cached_tokens + self.cache_write_tokens)
            and self.output_tokens >= self.reasoning_tokens
        )


class Tariff(Protocol):
    def cost(self, usage: Usage) -> int:
        """In nano-dollars."""

    def as_data(self) -> dict[str, Any]:
        """The rates for the call's record, which holds no floats."""


class Price:
    """US dollars for a million tokens. Tokens read from a cache, or written to it, cost `input` unless stated."""

    def __init__(
        self,
        *,
        input: Decimal | str,
        output: Decimal | str,
        cached: Decimal | str | None = None,
        cache_write: Decimal | str | None = None,
    ) -> None:
        self.input, self.output = dollars(input), dollars(output)
        self.cached = None if cached is None else dollars(cached)
        self.cache_write = None if cache_write is None else dollars(cache_write)

    def cost(self, usage: Usage) -> int:
        fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        charges = (
            (fresh, self.input),
            (usage.cached_tokens, self.cached),
            (usage.cache_write_tokens, self.cache_write),
            (usage.output_tokens, self.output),
        )
        return to_nanos(
            sum((n * (self.input if rate is None else rate) for n, rate in charges), Decimal(0)) / TOKENS_PER_RATE
        )

    def as_data(self) -> dict[str, Any]:
        return {name: f"{rate:f}" for name, rate in vars(self).items() if rate is not None}


def fewest_tokens(text: str) -> int:
    """A lower bound for any model. Tokenizers split text at least this often, and a fifth is left as a margin."""
    return sum(1 for _ in _TOKEN_OR_MORE.finditer(text)) * 4 // 5


def worst_cost(tariff: Tariff, input_tokens: int, output_tokens: int) -> int:
    """The cost with every input token at its most expensive rate."""
    fresh = Usage(input_tokens, output_tokens)
    return max(tariff.cost(fresh), tariff.cost(replace(fresh, cache_write_tokens=input_tokens)))
