"""List prices, from the table that the installed genai-prices carries. Nothing is fetched."""

from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Protocol, Union

from workflow.money import dollars, to_nanos

if TYPE_CHECKING:
    from genai_prices.types import TieredPrices

MOST_TOKENS = 10**8  # far above any context window, and within an integer column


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
    def is_credible(self) -> bool:
        return (
            all(type(count) is int and 0 <= count <= MOST_TOKENS for count in asdict(self).values())
            and self.input_tokens >= max(1, self.cached_tokens + self.cache_write_tokens)
            and self.output_tokens >= self.reasoning_tokens
        )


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


RATES = {"input": "input_mtok", "output": "output_mtok", "cached": "cache_read_mtok", "cache_write": "cache_write_mtok"}

Rate = Union[Decimal, "TieredPrices"]


class ListPrice:
    """Some models are dearer, for every token of a call, once its input passes a certain length."""

    def __init__(self, rates: dict[str, Rate]) -> None:
        starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
        self._base = _price_at(rates, 0)
        self._above = {start: _price_at(rates, start + 1) for start in sorted(starts)}

    def cost(self, usage: Usage) -> int:
        passed = [price for start, price in self._above.items() if usage.input_tokens > start]
        return (passed[-1] if passed else self._base).cost(usage)

    def as_data(self) -> dict[str, Any]:
        import genai_prices

        tiers = {f"above_{start}": price.as_data() for start, price in self._above.items()}
        return {**self._base.as_data(), **tiers, "source": f"genai-prices {genai_prices.__version__}"}


def list_price(provider: str, model: str) -> ListPrice | None:
    """As it stands now. None where the table lacks the model, or a rate for its input or output."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import, and only a model call needs it

    try:
        _, listed = get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
    prices = vars(listed.get_prices(datetime.now(UTC)))
    rates = {name: prices[key] for name, key in RATES.items() if prices.get(key) is not None}
    return ListPrice(rates) if rates.keys() >= {"input", "output"} else None


def _price_at(rates: dict[str, Rate], input_tokens: int) -> Price:
    def flat(rate: Rate) -> Decimal:
        from genai_prices.types import TieredPrices

        if isinstance(rate, TieredPrices):
            return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
        return rate

    return Price(**{name: flat(rate) for name, rate in rates.items()})
