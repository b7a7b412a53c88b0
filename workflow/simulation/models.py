"""Models that need no settings, for calls that no provider is going to answer."""

from typing import Any

from workflow.calls.models import Model
from workflow.calls.prices import Price
from workflow.errors import Fatal

FREE = Price(input="0", output="0")


def named(model: Model, name: str, price: Price | None) -> Model:
    """`model`, or if it is the default and VIDIMA_MODEL is not set, one like it with this name and price."""
    try:
        _ = model.name
    except Fatal:
        settings: dict[str, Any] = model.settings
        return Model(name, price=price, **settings)
    return model
