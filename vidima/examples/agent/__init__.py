"""An agent that looks into a customer's card payments, and may refund one once a person has approved."""

from .graph import flow

__all__ = ["flow"]
