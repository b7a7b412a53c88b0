"""How sure a share is that was found in a sample."""

from math import sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(hits: int, size: int) -> tuple[float, float]:
    """At 95%. Unlike the normal one, it stays sound for small samples, and has a width at a share of none or all."""
    if not size:
        return 0.0, 1.0
    centre = hits + _Z**2 / 2
    reach = _Z * sqrt(hits * (1 - hits / size) + _Z**2 / 4)
    low = (centre - reach) / (size + _Z**2)
    high = (centre + reach) / (size + _Z**2)
    # Rounding would otherwise leave a share of none or all just outside its own interval.
    return low if hits else 0.0, high if hits < size else 1.0
