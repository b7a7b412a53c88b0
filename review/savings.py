"""What a gate that learns its risk has saved and missed, and how well its estimates held, as figures and two plots.

Nobody saw the requests that policy approved. Spot checks are a random sample of them, so each counts by its weight.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from math import floor, log10
from typing import Any, NamedTuple

from django.db.models import Case, Count, F, Max, Min, Q, QuerySet, Sum, Value, When
from django.db.models.functions import Trunc

from review import learning
from review.models import Prediction, ReviewRequestQuerySet
from review.ranking import wilson_interval
from workflow.machine.enums import Outcome
from workflow.models import RiskFit
from workflow.store import fits

BANDS = (0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)  # of the estimate
_UNITS = {"second": timedelta(seconds=1), "minute": timedelta(minutes=1), "hour": timedelta(hours=1)}
_MAX_POINTS = 400

_REVIEWED = Q(decided_at__isnull=False)
_PASSED = Q(decided_at=None, request__status=Outcome.APPROVED)
_CHECKED = _REVIEWED & Q(request__spot_check=True)
_WRONG = Q(wrong=True)


class Totals(NamedTuple):
    reviewed: int = 0
    passed: int = 0
    checked: int = 0  # spot checks, which are among those reviewed
    checked_wrong: int = 0
    saved_usd: float = 0
    caught_usd: float = 0
    expected_usd: float = 0  # harm missed, by the estimates
    missed_usd: float = 0  # harm missed, by the spot checks

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))


_TOTALS: dict[str, Any] = {
    "reviewed": Count("pk", filter=_REVIEWED),
    "passed": Count("pk", filter=_PASSED),
    "checked": Count("pk", filter=_CHECKED),
    "checked_wrong": Count("pk", filter=_CHECKED & _WRONG),
    "saved_usd": Sum("review_usd", filter=_PASSED, default=0),
    "caught_usd": Sum("harm_usd", filter=_WRONG, default=0),
    "expected_usd": Sum(F("p_error") * F("harm_usd"), filter=_PASSED, default=0),
    "missed_usd": Sum((F("weight") - 1) * F("harm_usd"), filter=_WRONG, default=0),
}


@dataclass(frozen=True)
class Band:
    """The decided requests whose estimates lay between two of `BANDS`."""

    least: float
    most: float
    size: int
    predicted: float
    found: float
    interval: tuple[float, float]

    @property
    def x(self) -> str:
        return f"{self.predicted:.2%}"

    @property
    def ys(self) -> list[str]:
        return [f"{1 - share:.2%}" for share in (self.found, *self.interval)]


@dataclass(frozen=True)
class GateSavings:
    flow: str
    gate: str
    fit: RiskFit | None  # None while it has none to use
    known: int  # decisions to learn from, up to the number that a first fit needs
    bands: list[Band]
    running: list[tuple[datetime, Totals]]  # the totals up to each time, from zero

    @property
    def totals(self) -> Totals:
        return self.running[-1][1]

    @property
    def share_passed(self) -> float:
        return self.totals.passed / (self.totals.passed + self.totals.reviewed or 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Round amounts from zero to above every line, each with its distance from the top."""
        most = max(self.totals.saved_usd, self.totals.expected_usd, self.totals.missed_usd, 1)
        unit = 10.0 ** floor(log10(most / 4))
        step = next(unit * times for times in (1, 2, 2.5, 5, 10) if 4 * unit * times >= most)
        return [(step * index, f"{1 - index / 4:.0%}") for index in range(5)]

    @property
    def lines(self) -> dict[str, str]:
        """The points of each line, in a square of side 100."""
        (start, _), (end, _), top = self.running[0], self.running[-1], self.ticks[-1][0]
        return {
            name.removesuffix("_usd"): " ".join(
                f"{100 * (at - start) / (end - start):.2f},{100 - 100 * getattr(totals, name) / top:.2f}"
                for at, totals in self.running
            )
            for name in ("expected_usd", "missed_usd", "saved_usd")
        }


def savings_of(requests: ReviewRequestQuerySet) -> Iterator[GateSavings]:
    """For each gate that learns, over those of `requests` that a person or policy has decided."""
    decided = Prediction.objects.filter(_REVIEWED | _PASSED, request__in=requests.values("pk"))
    spans = decided.values_list("flow", "gate").annotate(Min("request__closed_at"), Max("request__closed_at"))
    for flow, gate, first, last in spans.order_by("flow", "gate"):
        own, fit = decided.filter(flow=flow, gate=gate), fits.newest(flow, gate)
        known = learning.examples_of(flow, gate)[: learning.MIN_DECISIONS].count()
        yield GateSavings(
            flow, gate, fit if fit and fit.body else None, known, _bands(own), _running(own, last - first)
        )


def _running(decided: QuerySet[Prediction], span: timedelta) -> list[tuple[datetime, Totals]]:
    unit = next((name for name, length in _UNITS.items() if span <= length * _MAX_POINTS), "day")
    rows = decided.values(start=Trunc("request__closed_at", unit)).annotate(**_TOTALS).order_by("start")
    periods: list[dict[str, Any]] = [dict(row) for row in rows]
    starts = [period.pop("start") for period in periods]
    ends = (start + _UNITS.get(unit, timedelta(days=1)) for start in starts)
    totals = accumulate((Totals(**period) for period in periods), Totals.plus, initial=Totals())
    return list(zip([starts[0], *ends], totals, strict=True))


def _bands(decided: QuerySet[Prediction]) -> list[Band]:
    edges: Sequence[tuple[float, float]] = list(pairwise(BANDS))
    band = Case(*(When(p_error__lte=most, then=Value(index)) for index, (_, most) in enumerate(edges)))
    sums = (
        decided.filter(_REVIEWED, p_error__isnull=False)
        .annotate(band=band)
        .values_list("band")
        .annotate(
            size=Count("pk"),
            total=Sum("weight"),
            squares=Sum(F("weight") * F("weight")),
            predicted=Sum(F("weight") * F("p_error")),
            found=Sum("weight", filter=_WRONG, default=0),
        )
        .order_by("band")
    )
    bands = []
    for index, size, total, squares, predicted, found in sums:
        effective_size, share = total**2 / squares, min(found / total, 1)  # unequal weights make a sample worth less
        interval = wilson_interval(share * effective_size, effective_size)
        least, most = edges[index]
        bands.append(Band(least, most, size, predicted / total, share, interval))
    return bands
