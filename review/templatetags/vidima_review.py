from django import template

register = template.Library()


@register.filter
def percent(share: float) -> str:
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


@register.filter
def rounded_usd(amount: float) -> str:
    return f"${amount:,.2f}".removesuffix(".00") if amount < 100 else f"${amount:,.0f}"
