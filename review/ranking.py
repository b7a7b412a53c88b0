"""The order of the review queue, and the calibration of each gate's predicted error rate.

A request's weight is `p_error * harm_usd / review_usd`, doubled for each day that it waits. All weights grow at the
same rate, so the order never changes, and the logarithm of a weight at a fixed time can be stored and indexed.
"""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from math import sqrt
from statistics import NormalDist

from django.db.models import Avg, Count, Exists, OuterRef, Q

from review.models import Decision, ReviewRequestQuerySet
from workflow.machine.enums import POLICY, Outcome
from workflow.machine.manifest import RiskFigures

_Z = NormalDist().inv_cdf(0.975)

FOUND_WRONG = (Outcome.REJECTED, Outcome.CHANGES, Outcome.EDITED)
WAS_WRONG = Q(status__in=FOUND_WRONG) | Q(changed_items__isnull=False)

DOUBLING_SECONDS = 86_400
_DEFAULT_WEIGHT = Decimal(1)  # for a gate with no risk estimate: expected harm equals the cost of a review
_MIN_WEIGHT, _MAX_WEIGHT = Decimal("0.01"), Decimal(10**12)  # a weight of zero would never grow
_NEAR_EXPIRY_SHARE = 0.25  # of a request's lifetime
_AHEAD_OF_ALL = -1e7


@dataclass(frozen=True)
class Stake:
    p_error: Decimal
    harm_usd: Decimal
    review_usd: Decimal

    @classmethod
    def of(cls, risk: RiskFigures | None) -> "Stake | None":
        return cls(Decimal(risk.p_error), Decimal(risk.harm_usd), Decimal(risk.review_usd)) if risk else None

    @property
    def worth(self) -> Decimal:
        return self.p_error * self.harm_usd / self.review_usd

    @property
    def chance(self) -> str:
        return f"{_rounded(self.p_error * 100)}%"

    @property
    def times(self) -> str:
        return _rounded(self.worth)


def rank_of(risk: RiskFigures | None, opened_at: datetime) -> float:
    stake = Stake.of(risk)
    worth = min(max(stake.worth, _MIN_WEIGHT), _MAX_WEIGHT) if stake else _DEFAULT_WEIGHT
    return opened_at.timestamp() / DOUBLING_SECONDS - float(worth.ln() / Decimal(2).ln())


def rises_at(opened_at: datetime, expires_at: datetime | None) -> datetime | None:
    return expires_at - (expires_at - opened_at) * _NEAR_EXPIRY_SHARE if expires_at else None


def rank_near_expiry(expires_at: datetime) -> float:
    """Below zero, and so ahead of every other rank; the soonest to expire is the lowest."""
    return _AHEAD_OF_ALL + expires_at.timestamp() / DOUBLING_SECONDS


def _rounded(number: Decimal) -> str:
    """No decimals from 10 up, and two significant figures below."""
    return f"{number:,.0f}" if number >= 10 else f"{Decimal(f'{number:.2g}').normalize():f}"


@dataclass(frozen=True)
class Sample:
    spot_check: bool
    size: int
    wrong: int
    predicted: float

    @property
    def found(self) -> float:
        return self.wrong / self.size

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.wrong, self.size)

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "under" if self.predicted < low else "over" if self.predicted > high else "consistent"


@dataclass
class GateRecord:
    flow: str
    gate: str
    passed_by_policy: int = 0
    samples: list[Sample] = field(default_factory=list)


def gate_records(requests: ReviewRequestQuerySet) -> list[GateRecord]:
    """For the estimates that flows give. `review.savings` has those that gates learn."""
    answered = requests.filter(status__in=[Outcome.APPROVED, *FOUND_WRONG], p_error__isnull=False, prediction=None)
    by_policy = Exists(Decision.objects.filter(request=OuterRef("pk"), actor=POLICY.id))
    groups = (
        answered.annotate(by_policy=by_policy)
        .values_list("flow", "gate", "by_policy", "spot_check")
        .annotate(size=Count("*"), wrong=Count("status", filter=WAS_WRONG), predicted=Avg("p_error"))
        .order_by("flow", "gate", "spot_check")
    )
    records: dict[tuple[str, str], GateRecord] = {}
    for flow, gate, is_by_policy, spot_check, size, wrong, predicted in groups:
        record = records.setdefault((flow, gate), GateRecord(flow, gate))
        if is_by_policy:
            record.passed_by_policy += size
        else:
            record.samples.append(Sample(spot_check, size, wrong, predicted))
    return list(records.values())


def wilson_interval(hits: float, size: float) -> tuple[float, float]:
    """The 95% Wilson interval. Unlike the normal approximation, it holds for small samples and at 0% or 100%."""
    if not size:
        return 0.0, 1.0
    centre = hits + _Z**2 / 2
    margin = _Z * sqrt(hits * (1 - hits / size) + _Z**2 / 4)
    low = (centre - margin) / (size + _Z**2)
    high = (centre + margin) / (size + _Z**2)
    # Rounding would otherwise put a share of 0% or 100% just outside its own interval.
    return low if hits else 0.0, high if hits < size else 1.0
