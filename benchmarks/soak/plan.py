"""All that a seed fixes: each order's inputs, what people decide on it, how it must end, and the faults."""

import hashlib
import json
import math
import random
from fractions import Fraction
from typing import NamedTuple

VENDORS = ("Acme", "Borel", "Corvo", "Dunlin", "Elgon", "Fenner", "Gault", "Hobb")
FEE_CENTS = 25  # which version 2 of a contract adds
WEB_SHARE = 0.2
LEAD = 5  # orders by which each fault comes early, so that the last also meets running threads

# By flow and decision. `interrupt` cancels a thread while it runs, and `cancel` when it waits at its gate.
CASES = {
    "notice": {"none": 240},
    "payment": {"approve": 44, "edit": 16, "reject": 12, "cancel": 8},
    "invoice": {"approve": 10, "edit": 10, "reject": 4},
    "trip": {"approve": 6, "reject": 3, "cancel": 3, "interrupt": 4},
    "contract": {"move": 16, "approve": 4},
    "refund": {"approve": 10, "edit": 3, "reject": 3},
    "dispute": {"approve": 2, "edit": 1, "reject": 1},
}

# Each fault's share, and the variants of it.
FAULTS = {
    "kill a worker": (6, [""]),
    "kill a shared process": (8, ["before_code", "after_call", "after_code", "before_commit", "after_commit"]),
    "kill a process in a shared commit": (6, ["in_shared_commit"]),
    "kill an isolated process": (18, ["before_code", "after_code"]),
    "kill the sweeper": (5, [""]),
    "kill the web process": (4, [""]),
    "kill every process": (1, [""]),
    "crash PostgreSQL": (3, [""]),
    "restart Redis": (6, [""]),
    "empty the broker": (12, [""]),
    "pause a worker": (4, [""]),
    "pause a process of a pool": (10, [""]),
    "pause the sweeper": (3, [""]),
    "pause the web process": (4, [""]),
    "kill the provider": (4, [""]),
    "make the provider refuse": (6, [""]),
}
NEED_SERVERS = ("crash PostgreSQL", "restart Redis")


class Order(NamedTuple):
    number: int
    flow: str
    decision: str
    by_web: bool
    vendor: str
    cents: int
    edited_cents: int
    delay: float  # in seconds, from its start to an interruption

    @property
    def lines(self):
        return [self.cents, self.cents + 1, self.cents + 2]

    @property
    def scan(self):
        return " ".join(map(str, self.lines)).encode() + b"\n" + random.Random(self.cents).randbytes(20_000)

    @property
    def ending(self):
        if self.decision in ("cancel", "interrupt"):
            return "cancelled"
        return "failed" if (self.flow, self.decision) == ("trip", "reject") else "completed"

    @property
    def effects(self):
        """Those that must stand in the end, as kind and values."""
        if self.decision in ("reject", "cancel", "interrupt"):
            return []
        if self.flow == "notice":
            return [("mail", {"cents": self.cents})]
        if self.flow == "invoice":
            lines = [self.edited_cents, self.lines[2]] if self.decision == "edit" else self.lines
            return [("post", {"sha256": hashlib.sha256(self.scan).hexdigest(), "lines": lines})]
        cents = {"edit": self.edited_cents, "move": self.cents + FEE_CENTS}.get(self.decision, self.cents)
        payment = ("pay", {"vendor": self.vendor, "cents": cents})
        if self.flow == "trip":
            nights = [("book", {"vendor": self.vendor, "night": night}) for night in (1, 2)]
            return [("reserve", {"cents": self.cents}), *nights, payment]
        return [payment]


class Fault(NamedTuple):
    number: int
    kind: str
    variant: str
    after: int  # it is due once this many orders have ended
    target: int  # which worker
    length: float  # from 0 to 1: how long a pause or an outage lasts


class Plan:
    """Each case and each fault comes once before any is drawn by its share, so a small run has them all.

    A plan begins with each smaller one that has its seed and as many faults for each thread.
    """

    def __init__(self, seed, threads, faults, *, embedded):
        self.seed, self._spacing = seed, Fraction(threads, faults or 1)
        self._shares = {kind: share for kind, (share, _) in FAULTS.items() if not (embedded and kind in NEED_SERVERS)}
        self.orders, self.faults = list(map(self.order, range(threads))), list(map(self._fault, range(faults)))

    def cut(self, threads):
        """Drop what comes after that many threads, rounded up to a whole number of faults."""
        step = self._spacing.numerator if self.faults else 1
        threads = math.ceil(threads / step) * step
        del self.orders[threads:], self.faults[int(threads / self._spacing) :]

    def _fault(self, number):
        chance = random.Random(f"{self.seed}/fault/{number}")
        first = random.Random(f"{self.seed}/faults").sample(list(self._shares), len(self._shares))
        kind = first[number] if number < len(first) else chance.choices(list(self._shares), self._shares.values())[0]
        after = max(int((number + chance.random()) * self._spacing) - LEAD, 1)
        return Fault(
            number, kind, chance.choice(FAULTS[kind][1]), after, chance.randrange(2), round(chance.random(), 3)
        )

    def order(self, number):
        chance = random.Random(f"{self.seed}/order/{number}")
        shares = {(flow, decision): share for flow, each in CASES.items() for decision, share in each.items()}
        cases = list(shares)
        flow, decision = cases[number] if number < len(cases) else chance.choices(cases, shares.values())[0]
        cents = chance.randint(1000, 99_999)
        by_web = number % 2 == 0 if number < len(cases) else chance.random() < WEB_SHARE
        edited_cents, delay = chance.randrange(1, cents), round(chance.uniform(0, 2), 3)
        return Order(number, flow, decision, by_web, chance.choice(VENDORS), cents, edited_cents, delay)


def canonical(value):
    return json.dumps(value, sort_keys=True)
