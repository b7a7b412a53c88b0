from dataclasses import replace
from decimal import Decimal
from typing import Any, Protocol

from workflow.calls.usage import Usage
from workflow.money import dollars, to_nanos

PER = 1_000_000


class Tariff(Protocol):
    def cost(self, usage: Usage) -> int:
        """In nano-dollars."""

    def as_data(self) -> dict[str, Any]:
        """For the call's record, so without floats."""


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
        return to_nanos(sum((n * (self.input if rate is None else rate) for n, rate in charges), Decimal(0)) / PER)

    def as_data(self) -> dict[str, Any]:
        return {name: f"{rate:f}" for name, rate in vars(self).items() if rate is not None}


def worst_cost(tariff: Tariff, input_tokens: int, output_tokens: int) -> int:
    """With every input token at the dearest of its rates."""
    fresh = Usage(input_tokens, output_tokens)
    return max(tariff.cost(fresh), tariff.cost(replace(fresh, cache_write_tokens=input_tokens)))
