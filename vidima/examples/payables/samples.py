"""Made-up vendors and orders, and their invoices as PDFs with a text layer, such as a scanner's OCR adds."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from random import Random
from textwrap import wrap
from typing import NamedTuple

from pydantic import BaseModel


class Vendor(NamedTuple):
    name: str
    iban: str
    cost_centre: str
    prices: dict[str, str]


class OrderLine(BaseModel):
    item: str
    quantity: int
    delivered: int
    amount_usd: Decimal


class Order(BaseModel):
    vendor: str
    cost_centre: str
    lines: list[OrderLine]


def _iban(account: str) -> str:
    """At a bank that does not exist. 31181318 is its code, VIDI, and 1611 is GB."""
    return f"GB{98 - int(f'31181318{account}161100') % 97:02}VIDI{account}"


PAPER = Vendor(
    "Larkfield Office Supply",
    _iban("40127633019284"),
    "facilities",
    {"Copy paper, box": "18.50", "Toner, black": "31.00", "Whiteboard pens": "6.40", "Desk trays": "4.75"},
)
CLEANING = Vendor(
    "Mossgate Cleaning",
    _iban("20557190384412"),
    "facilities",
    {"Office cleaning, hour": "24.00", "Windows, floor": "19.00", "Hand soap, 5 l": "9.20"},
)
HOSTING = Vendor(
    "Tallowmere Hosting", _iban("60831255670931"), "engineering", {"Build server": "42.00", "Backup, TB": "11.00"}
)
PARTS = Vendor(
    "Quillon Components",
    _iban("30964418827705"),
    "engineering",
    {"Sensor board": "27.90", "Ribbon cable": "3.60", "Power supply": "16.25"},
)
TOOLS = Vendor(
    "Haldane Test Gear", _iban("77310925548160"), "engineering", {"Multimeter": "148.00", "Probe set": "36.50"}
)
OTHER_IBAN = _iban("99104466120037")
ON_FILE = (PAPER, CLEANING, HOSTING, PARTS)
VENDORS = {vendor.name: vendor for vendor in (*ON_FILE, TOOLS)}


def _order(number: int, vendor: Vendor) -> Order:
    chance, lines = Random(number), []
    for item, price in vendor.prices.items():
        quantity = chance.randint(2, 4)
        lines.append(OrderLine(item=item, quantity=quantity, delivered=quantity, amount_usd=quantity * Decimal(price)))
    if vendor is PARTS and number % 3:  # this vendor often bills for more than it has delivered
        lines[0].delivered -= 1
    return Order(vendor=vendor.name, cost_centre=vendor.cost_centre, lines=lines)


_VENDORS_IN_TURN = [*ON_FILE * 49, *[TOOLS] * 4]
ORDERS = {f"PO-{number}": _order(number, vendor) for number, vendor in enumerate(_VENDORS_IN_TURN, start=1000)}


def scan(order: str, *, markup: str = "0", extra: str = "", iban: str = "") -> bytes:
    """The order's invoice. It may add `markup` to the first unit price, add an item, or name another account."""
    vendor = VENDORS[ORDERS[order].vendor]
    rows = [(line.item, line.quantity, line.amount_usd / line.quantity) for line in ORDERS[order].lines]
    rows[0] = (*rows[0][:2], rows[0][2] + Decimal(markup))
    rows += [(extra, 1, Decimal("35.00"))] if extra else []
    total = sum(quantity * price for _, quantity, price in rows)
    table = [f"{item:<24}{count:>4}{f'${price:,}':>11}{f'${count * price:,}':>11}" for item, count, price in rows]
    body = [
        "To: Fernhollow Ltd, Accounts Payable",
        "",
        f"Invoice {vendor.name[0]}-{int(order[3:]) * 7 + 13}",
        f"Your order {order}",
        "",
        f"{'Item':<24}{'Qty':>4}{'Each':>11}{'Amount':>11}",
        "-" * 50,
        *table,
        "-" * 50,
        f"Total due{f'${total:,}':>41}",
        "",
        "Please pay within 30 days, to",
        f"IBAN {' '.join(wrap(iban or vendor.iban, 4))}",
    ]
    return _pdf(vendor.name, body)


def _pdf(title: str, lines: Sequence[str]) -> bytes:
    """One page, tinted and a little askew. The same text always gives the same bytes."""
    text = " ".join(f"({line}) '" for line in lines)
    page = f".98 .97 .94 rg 0 0 420 400 re f .15 g 1 .006 -.006 1 0 0 cm BT /B 18 Tf 46 350 Td ({title}) Tj"
    page += f" /C 11 Tf 15.5 TL 0 -14 Td {text} ET"
    fonts = "/B<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>/C<</Type/Font/Subtype/Type1/BaseFont/Courier>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 420 400]/Resources<</Font<<{fonts}>>>>/Contents 4 0 R>>",
        f"<</Length {len(page)}>>stream\n{page}\nendstream",
    ]
    pdf, index = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        index += f"{len(pdf):010} 00000 n \n"
        pdf += f"{number} 0 obj\n{body}\nendobj\n"
    return f"{pdf}{index}trailer<</Size 5/Root 1 0 R>>\nstartxref\n{len(pdf)}\n%%EOF\n".encode("ascii")


SCANS = {
    "routine-1": scan("PO-1000"),
    "routine-2": scan("PO-1001"),
    "routine-3": scan("PO-1002"),
    "short-delivery": scan("PO-1003"),
    "overcharged": scan("PO-1004", markup="3.40", extra="Express delivery"),
    "changed-account": scan("PO-1005", iban=OTHER_IBAN),
    "new-vendor": scan("PO-1196"),
}


def write_scans(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in SCANS.items():
        (folder / f"{name}.pdf").write_bytes(data)
