"""List prices from the table in the installed genai-prices package. It is slow to import, and fetches nothing."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import TieredPrices

from workflow.calls.prices import Price, Tariff, Usage

RATES = {"input": "input_mtok", "output": "output_mtok", "cached": "cache_read_mtok", "cache_write": "cache_write_mtok"}

Rate = Decimal | TieredPrices


def list_price(provider: str, model: str) -> Tariff | None:
    """The current price. None if the table lacks the model, or a rate for its input or output."""
    try:
        _, listed = get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
    prices = vars(listed.get_prices(datetime.now(UTC)))
    rates = {name: prices[key] for name, key in RATES.items() if prices.get(key) is not None}
    return ListPrice(rates) if rates.keys() >= {"input", "output"} else None


class ListPrice:
    """Some models cost more, for every token of a call, once its input passes a certain length."""

    def __init__(self, rates: dict[str, Rate]) -> None:
        starts = {tier.start for rate in rates.values() if isinstance(rate, TieredPrices) for tier in rate.tiers}
        self._base = _price_at(rates, 0)
        self._above = {start: _price_at(rates, start + 1) for start in sorted(starts)}

    def cost(self, usage: Usage) -> int:
        passed = [price for start, price in self._above.items() if usage.input_tokens > start]
        return (passed[-1] if passed else self._base).cost(usage)

    def as_data(self) -> dict[str, Any]:
        tiers = {f"above_{start}": price.as_data() for start, price in self._above.items()}
        return {**self._base.as_data(), **tiers, "source": f"genai-prices {genai_prices.__version__}"}


def _price_at(rates: dict[str, Rate], input_tokens: int) -> Price:
    def flat(rate: Rate) -> Decimal:
        if isinstance(rate, TieredPrices):
            return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
        return rate

    return Price(**{name: flat(rate) for name, rate in rates.items()})
