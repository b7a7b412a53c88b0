"""The order of the queue.

A request is worth `p_error * harm_usd / review_usd`, and that weight doubles for each day that it waits. As all weights
grow alike, the order of two requests never changes, so their logarithms at one fixed moment can be stored and indexed.
"""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from workflow.rules.manifest import RiskFigures

DOUBLING_SECONDS = 86_400
WITHOUT_RISK = Decimal(1)  # as if a review just paid for itself
LEAST, MOST = Decimal("0.01"), Decimal(10**12)  # a worth of nothing would never grow
LAST_STRETCH = 0.25  # of a request's lifetime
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
    worth = min(max(stake.worth, LEAST), MOST) if stake else WITHOUT_RISK
    return opened_at.timestamp() / DOUBLING_SECONDS - float(worth.ln() / Decimal(2).ln())


def rises_at(opened_at: datetime, expires_at: datetime | None) -> datetime | None:
    return expires_at - (expires_at - opened_at) * LAST_STRETCH if expires_at else None


def rank_near_expiry(expires_at: datetime) -> float:
    """Below zero, and so ahead of every other rank; the soonest to expire is the lowest."""
    return _AHEAD_OF_ALL + expires_at.timestamp() / DOUBLING_SECONDS


def _rounded(number: Decimal) -> str:
    """Whole from ten up, and to two figures below."""
    return f"{number:,.0f}" if number >= 10 else f"{Decimal(f'{number:.2g}').normalize():f}"
