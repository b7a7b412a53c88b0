"""Learned risk as data: a gate's fit, and the estimate that it gives for one request. `review.regression` makes fits.

Both are content. A fit holds values from many threads, so a thread keeps just its own signals and what each added.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping
from decimal import ROUND_UP, Context
from math import fsum, log

from workflow.definition.values import Signal
from workflow.machine.manifest import Frozen

Signals = Mapping[str, Signal]

NUMBER, MISSING, RARE = "number", "null", "rare"  # levels; that of a text or a boolean is its JSON

# Signals that every gate adds to those of its flow.
GUESS, HARM, AGAINST_POLICY = "(p_error)", "(harm_usd)", "(against_policy)"

_MARGIN = 0.25  # how far a number may lie outside those seen, as a share of their range
_MAX_LOG_ODDS = 12
_DECIMALS = 4


def level_of(value: Signal) -> str:
    return NUMBER if isinstance(value, float) else json.dumps(value)


def pooled(level: str) -> str:
    """The level that stands for one that was seldom seen. Nothing stands for a number or a missing value."""
    return level if level in (NUMBER, MISSING) else RARE


class Estimate(Frozen):
    """The log-odds of an error are `base` and all of `terms`. With no fit, there are only the signals."""

    signals: dict[str, Signal]
    fit: str | None = None  # its digest
    base: float = 0
    terms: dict[str, float] = {}  # by signal

    @property
    def p_error(self) -> str:
        """Rounded up to three figures. In decimal arithmetic, so that every machine gets the same digits."""
        log_odds = min(max(fsum([self.base, *self.terms.values()]), -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
        exact = Context(prec=28)
        odds_against = exact.exp(exact.create_decimal(f"{-log_odds:.8f}"))
        return f"{Context(prec=3, rounding=ROUND_UP).divide(1, exact.add(1, odds_against)):f}"


Estimator = Callable[[str, Signals], Estimate]  # from the name of a gate, and a request's signals


def assuming(p_errors: Mapping[str, float]) -> Estimator:
    """For a simulation, which has no fits. A gate that is not in `p_errors` has learned nothing yet."""

    def estimate(gate: str, signals: Signals) -> Estimate:
        if gate not in p_errors:
            return Estimate(signals=dict(signals))
        chance = max(p_errors[gate] * (1 - 1e-6), 1e-9)  # just below, since an estimate is rounded up
        return Estimate(signals=dict(signals), fit="0" * 64, base=log(chance / (1 - chance)))

    return estimate


class Weights(Frozen):
    """What one signal adds to the log-odds: the weight of its level, and for a number also a piecewise linear curve."""

    levels: dict[str, float]
    knots: tuple[float, ...] = ()  # rising, from the least number seen to the greatest
    heights: tuple[float, ...] = ()

    def term(self, value: Signal, *, takes_any_number: bool = False) -> float | None:
        """None if too few decisions had such a value."""
        level = level_of(value)
        weight = self.levels.get(level, self.levels.get(pooled(level)))
        if weight is None or not isinstance(value, float):
            return weight
        nearest = min(max(value, self.knots[0]), self.knots[-1])
        if abs(value - nearest) > _MARGIN * (self.knots[-1] - self.knots[0]) and not takes_any_number:
            return None
        left = bisect_right(self.knots, nearest) - 1
        if nearest == self.knots[left]:
            return weight + self.heights[left]
        share = (nearest - self.knots[left]) / (self.knots[left + 1] - self.knots[left])
        return weight + self.heights[left] + share * (self.heights[left + 1] - self.heights[left])


class Fit(Frozen):
    salt: str = ""  # so that its digest cannot confirm a guess once it is erased
    base: float
    weights: dict[str, Weights]  # by signal

    def estimate(self, signals: Signals, digest: str) -> Estimate:
        """It cites no fit if the request is unlike those that people have decided."""
        found = {
            name: weights.term(signals.get(name), takes_any_number=name == HARM)
            for name, weights in self.weights.items()
        }
        terms = {name: round(term, _DECIMALS) for name, term in found.items() if term is not None}
        if len(terms) < len(found) or any(name not in found for name, value in signals.items() if value is not None):
            return Estimate(signals=dict(signals))
        base = fsum([self.base, *(term for name, term in terms.items() if name not in signals)])
        own = {name: term for name, term in terms.items() if name in signals}  # other names are other threads' content
        return Estimate(signals=dict(signals), fit=digest, base=round(base, _DECIMALS), terms=own)
