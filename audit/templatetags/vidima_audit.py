"""`{% load vidima_audit %}`: amounts that are kept in nano-dollars."""

from django import template

from workflow.money import from_nanos
from workflow.text import dollars

register = template.Library()


@register.filter
def nanos(amount: int, unpriced_calls: int = 0) -> str:
    """Format nano-dollars, adding "unknown" if some calls have no price."""
    if not unpriced_calls:
        return dollars(from_nanos(amount))
    return f"{dollars(from_nanos(amount))} + unknown" if amount else "unknown"


@register.filter
def signed_nanos(amount: int) -> str:
    sign = "+" if amount > 0 else "\N{MINUS SIGN}" if amount else ""
    return sign + nanos(abs(amount))
