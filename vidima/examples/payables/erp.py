"""The outside world, on a loopback port: `python -m vidima.examples.payables.erp`. It knows nothing of Vidima.

POST /mcp            an MCP server, with the tool `get_order`
POST /ledger/ACTION  a method of `Books`. It takes five requests a second, and one at a time for each vendor.
"""

import asyncio
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from pydantic import BaseModel, ValidationError, validate_call
from pydantic_core import to_jsonable_python
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse

from . import folder, samples
from .samples import ORDERS, Order


class Declined(Exception):
    """The ledger did nothing."""


class Entry(BaseModel):
    vendor: str
    order: str
    usd: Decimal


class Books(BaseModel):
    accounts: dict[str, str | None] = {vendor.name: vendor.iban for vendor in samples.ON_FILE}
    reservations: dict[str, Entry] = {}  # by key
    payments: list[tuple[str, Entry]] = []  # each with its reference
    released: set[str] = set()  # orders
    throttled: int = 0  # requests that exceeded a limit

    def reserve(self, vendor: str, order: str, usd: Decimal, key: str) -> dict[str, object]:
        found = self._order(vendor, order)
        if key not in self.reservations and self._reservation(order):
            raise Declined(f"The order {order} has already been invoiced.")
        self.reservations[key] = Entry(vendor=vendor, order=order, usd=usd)
        return {
            "cost_centre": found.cost_centre,
            "ordered_usd": sum(line.amount_usd for line in found.lines),
            "iban_on_file": self.accounts.get(vendor),
            "was_released": order in self.released,
        }

    def release(self, vendor: str, key: str) -> None:
        """A reservation that has been paid stays."""
        if key in self.reservations and all(paid.order != self.reservations[key].order for _, paid in self.payments):
            self.released.add(self.reservations.pop(key).order)

    def register(self, vendor: str, iban: str, replaces: str | None) -> None:
        if self.accounts.get(vendor) not in (replaces, iban):
            raise Declined(f"Another account has been put on file for {vendor} since this one was checked.")
        self.accounts[vendor] = iban

    def restore(self, vendor: str, iban: str | None, replaces: str) -> None:
        if self.accounts.get(vendor) == replaces:
            self.accounts[vendor] = iban

    def pay(self, vendor: str, order: str, iban: str, usd: Decimal, reference: str) -> None:
        """It pays each time that it is asked, so that a repeated payment would show."""
        if self.accounts.get(vendor) != iban:
            raise Declined(f"That is not the bank account on file for {vendor}.")
        if not (reserved := self._reservation(order)) or usd > reserved.usd:
            raise Declined(f"Less than ${usd:,} is reserved for {order}.")
        self.payments.append((reference, Entry(vendor=vendor, order=order, usd=usd)))

    def find_payment(self, vendor: str, reference: str) -> Decimal | None:
        return next((paid.usd for each, paid in self.payments if each == reference), None)

    def shortfalls(self, vendor: str, order: str) -> list[str]:
        short = (line for line in self._order(vendor, order).lines if line.delivered < line.quantity)
        return [f"{line.item}: {line.delivered} of {line.quantity} were delivered." for line in short]

    def _order(self, vendor: str, number: str) -> Order:
        if number not in ORDERS or ORDERS[number].vendor != vendor:
            raise Declined(f"{vendor} has no order {number}.")
        return ORDERS[number]

    def _reservation(self, order: str) -> Entry | None:
        return next((each for each in self.reservations.values() if each.order == order), None)


class Ledger:
    ACTIONS = ("reserve", "release", "register", "restore", "pay", "find_payment", "shortfalls")

    def __init__(self, file: Path) -> None:
        self.rate, self.window_seconds, self.work_seconds = 5, 1.0, 0.05
        self.books = Books.model_validate_json(file.read_bytes()) if file.exists() else Books()
        self._file = file
        self._actions = {name: validate_call(getattr(self.books, name)) for name in self.ACTIONS}
        self._arrivals: deque[float] = deque()
        self._busy: set[str] = set()

    async def handle(self, request: Request) -> JSONResponse:
        action = self._actions.get(request.path_params["action"])
        # A web page can post a form to loopback, but not JSON.
        if action is None or request.headers.get("Content-Type") != "application/json":
            return JSONResponse(f"Post JSON to one of: {', '.join(self.ACTIONS)}.", HTTPStatus.BAD_REQUEST)
        values = await request.json()
        vendor = str(values.get("vendor"))
        try:
            if not self._admits(vendor):
                self.books.throttled += 1
                return JSONResponse("The ledger is busy.", HTTPStatus.TOO_MANY_REQUESTS)
            try:
                await self.work()
                return JSONResponse(to_jsonable_python(action(**values)))
            finally:
                self._busy.remove(vendor)
        except (Declined, ValidationError) as error:
            return JSONResponse(str(error), HTTPStatus.CONFLICT)
        finally:
            replace_file(self._file, self.books.model_dump_json(indent=2))

    async def work(self) -> None:
        await asyncio.sleep(self.work_seconds)

    def _admits(self, vendor: str) -> bool:
        now = time.monotonic()
        while self._arrivals and self._arrivals[0] <= now - self.window_seconds:
            self._arrivals.popleft()
        if len(self._arrivals) >= self.rate or vendor in self._busy:
            return False
        self._arrivals.append(now)
        self._busy.add(vendor)
        return True


def application(ledger: Ledger) -> Starlette:
    server = MCPServer("orders", log_level="WARNING")

    @server.tool()
    def get_order(number: str) -> Order | None:
        """The purchase order with this number, or null if there is none."""
        return ORDERS.get(number)

    server.custom_route("/ledger/{action}", ["POST"])(ledger.handle)
    return server.streamable_http_app(json_response=True, stateless_http=True)


def listen() -> socket.socket:
    """Bind a free port, and write its address where the flow looks for it."""
    (folder() / "inbox").mkdir(parents=True, exist_ok=True)
    listener = socket.create_server(("127.0.0.1", 0))
    replace_file(folder() / "erp.url", f"http://127.0.0.1:{listener.getsockname()[1]}")
    return listener


def replace_file(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)


def main() -> None:
    samples.write_scans(folder() / "scans")
    app = application(Ledger(folder() / "books.json"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen() as listener:
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    (folder() / "erp.url").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
