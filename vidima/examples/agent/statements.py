"""Three made-up customers' card payments."""

from decimal import Decimal

from pydantic import BaseModel

from .state import Customer


class Payment(BaseModel):
    id: str
    merchant: str
    amount_usd: Decimal
    at: str


def _paid(*rows: tuple[str, str, str, str]) -> list[Payment]:
    return [Payment(id=id, merchant=merchant, amount_usd=Decimal(usd), at=at) for id, merchant, usd, at in rows]


STATEMENTS: dict[Customer, list[Payment]] = {
    "amara": _paid(
        ("P-1041", "Harbour Books", "27.50", "Monday 12:10"),
        ("P-1042", "Northgate Garage", "64.00", "Tuesday 08:31"),
        ("P-1043", "Northgate Garage", "64.00", "Tuesday 08:32"),
    ),
    "jonas": _paid(
        ("P-2210", "City Trams", "3.20", "Wednesday 07:55"),
        ("P-2211", "City Trams", "3.20", "Wednesday 17:40"),
        ("P-2212", "Linden Grocers", "41.86", "Thursday 18:05"),
    ),
    "mei": _paid(
        ("P-3307", "Orchard Cinema", "22.00", "Friday 19:20"),
        ("P-3308", "Lantern Noodles", "16.75", "Friday 21:45"),
    ),
}
