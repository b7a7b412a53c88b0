from decimal import Decimal

from workflow.money import dollars, to_nanos

PER = 1_000_000


class Price:
    """US dollars for a million tokens."""

    def __init__(self, *, input: Decimal | str, output: Decimal | str, cached: Decimal | str | None = None) -> None:
        self.input, self.output = dollars(input), dollars(output)
        self.cached = None if cached is None else dollars(cached)

    def nanos(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> int:
        """`cached_tokens` are a part of `input_tokens`."""
        cached_rate = self.input if self.cached is None else self.cached
        fresh = input_tokens - cached_tokens
        return to_nanos((fresh * self.input + cached_tokens * cached_rate + output_tokens * self.output) / PER)

    def as_data(self) -> dict[str, str]:
        rates = {"input": self.input, "output": self.output, "cached": self.cached}
        return {name: f"{rate:f}" for name, rate in rates.items() if rate is not None}
