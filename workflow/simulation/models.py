"""Models that need no settings, for calls that no provider is going to answer."""

from workflow.calls.models import Model
from workflow.calls.prices import Price
from workflow.errors import Fatal


def named(model: Model, name: str, price: Price | None) -> Model:
    """`model`, or if it is the default and VIDIMA_MODEL is not set, one like it with this name and price."""
    try:
        _ = model.name
    except Fatal:
        return Model(name, max_tokens=model.max_tokens, price=model.price or price)
    return model
