"""Fits a gate's error rate to its signals, by logistic regression. Only the sweeper imports this, when it is needed.

Each feature enters twice: as it is, and fading with the age of the decision. The first weight is learned from the whole
window, and the second follows a recent change, such as a model that got worse. A new request gets their sum.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from workflow.definition.values import Signal
from workflow.machine.estimates import NUMBER, Fit, Signals, Weights, level_of, pooled

MIN_SUPPORT = 5  # decisions with a signal, or with one of its levels, before it gets a weight
MAX_SIGNALS = 64
MAX_LEVELS = 250  # of one signal
SEGMENTS = 5  # of a number's curve
HALF_LIFE = 300  # of the fading features, in decisions
SHIFT_HALF_LIVES = (50, 200, 800)  # of the features for a change in the error rate of all requests

# The spread that is expected of a weight before any decision, in log-odds. A feature is multiplied by it.
_LEVEL_SPREAD, _TREND_SPREAD, _BEND_SPREAD = 0.7, 2.0, 0.5
_RECENT_SPREAD = 0.5  # as a share of those
_DECIMALS = 4

_libraries = ThreadpoolController()

Floats = NDArray[np.float64]


class Example(NamedTuple):
    signals: Signals
    wrong: bool
    weight: float  # the requests that it stands for: more than one for a spot check


class _Features:
    """The columns of one signal: one for each level, then for numbers one for each segment and one for their trend."""

    def __init__(self, values: Sequence[Signal]) -> None:
        levels = [level_of(value) for value in values]
        common = {level for level, count in Counter(levels).most_common(MAX_LEVELS) if count >= MIN_SUPPORT}
        levels = [level if level in common else pooled(level) for level in levels]
        self.counts = Counter(levels)
        column = {level: index for index, level in enumerate(self.counts)}
        cells = (np.arange(len(levels)), [column[level] for level in levels])
        blocks = [sparse.coo_array((np.full(len(levels), _LEVEL_SPREAD), cells))]

        self.knots: Floats = np.empty(0)
        if self.counts[NUMBER] >= MIN_SUPPORT:
            numbers = np.array([value if isinstance(value, float) else np.nan for value in values])
            self.knots = np.unique(np.nanquantile(numbers, np.linspace(0, 1, SEGMENTS + 1)))
            blocks.append(sparse.coo_array(np.nan_to_num(self._curve(numbers))))
        self.matrix: Any = sparse.hstack(blocks)

    def _curve(self, numbers: Floats) -> Floats:
        starts, ends = self.knots[:-1], self.knots[1:]
        ramps = (np.clip(numbers[:, None], starts, ends) - starts) / (ends - starts) - 0.5
        trend = ramps.sum(axis=1) / max(len(starts), 1)
        return np.column_stack([ramps * _BEND_SPREAD, trend * _TREND_SPREAD])

    def weights(self, coefficients: Floats) -> Weights:
        of_levels, of_curve = np.split(coefficients, [len(self.counts)])
        levels = dict(zip(self.counts, (of_levels * _LEVEL_SPREAD).round(_DECIMALS).tolist(), strict=True))
        return Weights(
            levels={level: weight for level, weight in levels.items() if self.counts[level] >= MIN_SUPPORT},
            knots=self.knots.tolist(),
            heights=(self._curve(self.knots) @ of_curve).round(_DECIMALS).tolist() if len(self.knots) else (),
        )


def fit(examples: Sequence[Example]) -> Fit:
    """`examples` are newest first."""
    given = Counter(name for each in examples for name, value in each.signals.items() if value is not None)
    names = [name for name, count in given.most_common(MAX_SIGNALS) if count >= MIN_SUPPORT]
    features = {name: _Features([each.signals.get(name) for each in examples]) for name in names}

    ages = np.arange(len(examples))[:, None]
    lasting = sparse.hstack([each.matrix for each in features.values()])
    recent = lasting.multiply(_RECENT_SPREAD * 0.5 ** (ages / HALF_LIFE))
    shifts = _LEVEL_SPREAD * 0.5 ** (ages / np.array(SHIFT_HALF_LIVES))
    matrix = sparse.hstack([lasting, recent, sparse.coo_array(shifts)], format="csr")

    # Weights keep the reviewed requests from deciding the fit for the unreviewed. The choice of reviews depends on the
    # signals alone, so the full weights are not needed for that, and they would let one spot check swing the fit.
    weights = np.sqrt([each.weight for each in examples])
    weights /= weights.mean()

    # One wrong and one right request of the average kind, so that a run without errors does not give a rate of zero.
    average = sparse.csr_array((weights @ matrix / weights.sum())[None, :])
    with _libraries.limit(limits=1):
        model = LogisticRegression(solver="newton-cg", max_iter=200).fit(
            sparse.vstack([matrix, average, average], format="csr"),
            [*(each.wrong for each in examples), True, False],
            sample_weight=np.append(weights, [1, 1]),
        )

    of_lasting, of_recent, of_shifts = np.split(model.coef_[0], [lasting.shape[1], 2 * lasting.shape[1]])
    widths = [each.matrix.shape[1] for each in features.values()]
    by_signal = np.split(of_lasting + _RECENT_SPREAD * of_recent, np.cumsum(widths)[:-1])
    return Fit(
        base=round(float(model.intercept_[0] + _LEVEL_SPREAD * of_shifts.sum()), _DECIMALS),
        weights={name: features[name].weights(part) for name, part in zip(names, by_signal, strict=True)},
    )
